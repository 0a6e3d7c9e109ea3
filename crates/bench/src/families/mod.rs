//! The op families. Each knows which cases are its own, and makes the inputs that `peers.py` makes.

mod attention;
mod block_scaled;
mod copy;
mod decode;
mod elementwise;
mod experts;
mod gemm;
mod images;
mod layout;
mod mla;
mod quantized;
mod resnet;
mod rope;
mod rows;
mod sample;
mod serve;
mod step;

use crate::case::{Case, Malformed};
use crate::workload::Workload;

/// `None` if there is no such op, or none with this type and option.
type Found = Result<Option<Workload>, Malformed>;

pub fn find(case: &Case) -> Found {
    let families = [
        attention::find,
        block_scaled::find,
        copy::find,
        decode::find,
        elementwise::find,
        experts::find,
        gemm::find,
        images::find,
        layout::find,
        mla::find,
        quantized::find,
        resnet::find,
        rope::find,
        rows::find,
        sample::find,
        serve::find,
        step::find,
    ];
    families.iter().find_map(|find| find(case).transpose()).transpose()
}

#[cfg(test)]
mod tests {
    use ferrokern::{Arch, Device};

    use super::*;
    use crate::case::parse_list;
    use crate::method::Checked;

    fn workload(name: &str) -> Option<Workload> {
        find(&name.parse().unwrap()).unwrap()
    }

    #[test]
    fn every_op_passes_its_check_and_counts_its_work() {
        // The case, the elements of its inputs and output, and its operations.
        let cases = [
            ("bias_relu/TYPE/3x40", 2 * 120 + 40, None),
            ("copy/TYPE/3x40", 2 * 120, None),
            ("layer_norm/TYPE/3x40", 2 * 120 + 2 * 40, None),
            ("swiglu/TYPE/3x40", 3 * 120, None),
            ("rms_norm/TYPE/3x40", 2 * 120 + 40, None),
            ("add_rms_norm/TYPE/3x40", 4 * 120 + 40, None),
            ("softmax/TYPE/3x40", 2 * 120, None),
            ("softmax/TYPE/3x41/mask", 2 * 123 + 41, None),
            ("transpose/TYPE/3x40", 2 * 120, None),
            ("nchw_to_nhwc/TYPE/2x3x4x5", 2 * 120, None),
            ("nhwc_to_nchw/TYPE/2x4x5x3", 2 * 120, None),
            ("linear/TYPE/3x8x16", 48 + 128 + 24, Some(768.0)),
            ("linear/TYPE/3x8x16/bias_gelu", 48 + 128 + 8 + 24, Some(768.0)),
            ("attention/TYPE/1x2x1x5x64", 2 * 640 + 2 * 320, Some(12800.0)),
            ("attention/TYPE/1x2x1x5x64/causal", 2 * 640 + 2 * 320, Some(6400.0)),
            ("attention/TYPE/1x2x1x5x64/causal_window2", 2 * 640 + 2 * 320, Some(4096.0)),
            ("attention/TYPE/1x2x1x16x64/paged", 2 * 2048 + 2 * 1024, Some(131_072.0)),
            // Lengths of 3 and 7.
            ("attention/TYPE/2x2x1x5x64/mixed", 2 * 1280 + 2 * 640, Some(512.0 * 58.0)),
            ("decode/TYPE/2x2x1x32x64", 2 * 256 + 2 * 4096, None),
            // Eight queries and six pages.
            ("serve/TYPE/2x1x64/2x1x32+1x6x20", 2 * 1024 + 2 * 6144, Some(512.0 * (63.0 + 102.0))),
            ("mla/TYPE/1x2x5/prefill", 2 * 1920 + 2 * 1280, Some(16000.0)),
            ("conv2d/TYPE/1x4x4x3x8x3x2", 48 + 216 + 32, Some(1728.0)),
            ("conv2d/TYPE/1x4x4x8x8x3x1/depthwise", 128 + 72 + 128, Some(2304.0)),
            ("group_norm_silu/TYPE/1x2x2x64", 2 * 256 + 2 * 64, None),
            ("max_pool/TYPE/1x4x4x8", 128 + 32, None),
            ("rope_append/TYPE/3x4x2x16", 2 * 3 * 8 * 16, None),
            ("sample/TYPE/2x300/argmax", 600, None),
            ("sample/TYPE/2x300/top_k_top_p", 600, None),
        ];
        for arch in [Arch::Sm80, Arch::Sm90] {
            let stream = Device::simulated(arch).stream().unwrap();
            for (pattern, elements, operations) in cases {
                for (dtype, element_bytes) in [("f16", 2), ("bf16", 2), ("f32", 4)] {
                    let name = pattern.replace("TYPE", dtype);
                    let workload = workload(&name).expect(&name);
                    let checked = Checked::new(&stream, &workload, &Default::default())
                        .unwrap_or_else(|e| panic!("{name}, {arch}: {e}"));
                    assert_eq!(
                        (checked.bytes, workload.operations),
                        (elements * element_bytes, operations),
                        "{name}"
                    );
                }
            }
        }
    }

    #[test]
    fn every_quantized_layer_passes_its_check_and_counts_its_work() {
        // Bytes of the input, the weight, the scales and the output.
        let cases = [
            ("linear/i8/3x8x128", 384 + 1024 + 4 * (3 + 8) + 48),
            ("linear/e4m3/3x8x128", 384 + 1024 + 4 * 2 + 48),
            ("linear/w4a16/3x8x128", 768 + 512 + 4 * 8 + 48),
        ];
        for arch in [Arch::Sm80, Arch::Sm90] {
            let stream = Device::simulated(arch).stream().unwrap();
            for (name, bytes) in cases {
                let workload = workload(name).expect(name);
                let checked = Checked::new(&stream, &workload, &Default::default())
                    .unwrap_or_else(|e| panic!("{name}, {arch}: {e}"));
                assert_eq!((checked.bytes, workload.operations), (bytes, Some(6144.0)), "{name}");
            }
        }
    }

    #[test]
    fn a_published_format_passes_its_check_and_counts_its_stored_bytes() {
        for arch in [Arch::Sm80, Arch::Sm90] {
            let stream = Device::simulated(arch).stream().unwrap();
            for (format, row) in [("q4_k", 144), ("q6_k", 210), ("q8_0", 272), ("mxfp4", 136), ("w8a16", 258)]
            {
                let name = format!("linear/{format}/3x8x256");
                let workload = workload(&name).expect(&name);
                let checked = Checked::new(&stream, &workload, &Default::default())
                    .unwrap_or_else(|e| panic!("{name}, {arch}: {e}"));
                assert_eq!(checked.bytes, 1536 + 8 * row + 48, "{name}");
            }
        }
    }

    #[test]
    fn serving_over_fp8_passes_its_check_and_counts_a_byte_for_each_code() {
        let stream = Device::simulated(Arch::Sm90).stream().unwrap();
        let workload = workload("serve/e4m3/2x1x64/2x1x32+1x6x20").unwrap();
        assert_eq!(Checked::new(&stream, &workload, &Default::default()).unwrap().bytes, 4 * 1024 + 2 * 6144);
    }

    #[test]
    fn a_latent_decode_passes_its_check_and_counts_its_cache_once() {
        let stream = Device::simulated(Arch::Sm90).stream().unwrap();
        for (name, element_bytes) in [("mla/bf16/2x3x64", 2), ("mla/e4m3/2x3x64", 1)] {
            let workload = workload(name).expect(name);
            let bytes = Checked::new(&stream, &workload, &Default::default()).unwrap().bytes;
            assert_eq!(bytes, 128 * 576 * element_bytes + 2 * 6 * 1088, "{name}");
            assert_eq!(workload.operations, Some(2.0 * 6.0 * 64.0 * 1088.0), "{name}");
        }
    }

    #[test]
    fn sampling_with_all_options_checks_and_plans_both_ops() {
        let (stream, workload) =
            (Device::simulated(Arch::Sm90).stream().unwrap(), workload("sample/bf16/3x300/all").unwrap());
        let plan = Checked::new(&stream, &workload, &Default::default()).unwrap().plan().unwrap();
        for op in ["adjust", "sample_scan", "sample_pick"] {
            assert!(plan.launches.iter().any(|launch| launch.kernel.starts_with(op)), "{plan}");
        }
    }

    #[test]
    fn a_malformed_group_of_sequences_is_named() {
        for group in ["3x4", "0x1x8", "1x9x8", "causal"] {
            let found = find(&format!("serve/bf16/2x1x64/1x1x8+{group}").parse().unwrap());
            assert_eq!(found.err(), Some(Malformed::Group(group.to_owned())));
        }
    }

    #[test]
    fn an_unknown_op_type_or_option_is_never_timed_as_another() {
        for name in [
            "fft/f32/8",
            "transpose/i8/8x8",
            "transpose/q4_k/8x256",
            "transpose/f32/8x8/conjugate",
            "linear/f32/8x8x8/causal",
            "attention/f16/1x1x1x8x64/causal_local",
        ] {
            assert!(workload(name).is_none(), "{name}");
        }
    }

    #[test]
    fn the_yardstick_is_well_formed() {
        let found = |list: &str| parse_list(list, |case| find(&case)).unwrap();
        for list in [
            include_str!("../../../../yardstick/cases.txt"),
            include_str!("../../../../yardstick/portable.txt"),
        ] {
            assert!(found(list).iter().any(Option::is_some));
        }
        for sweep in [
            include_str!("../../../../yardstick/attention-sweep.txt"),
            include_str!("../../../../yardstick/gemm-sweep.txt"),
            include_str!("../../../../yardstick/generation.txt"),
            include_str!("../../../../yardstick/quantized.txt"),
            include_str!("../../../../yardstick/width-sweep.txt"),
        ] {
            assert!(found(sweep).iter().all(Option::is_some));
        }
    }
}
