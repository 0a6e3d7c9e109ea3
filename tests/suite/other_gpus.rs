//! The portable plans for GPUs that none of the timings come from. No plan depends on the size of L2.

use std::num::NonZeroU32;

use ferrokern::{
    Arch, Attention, Conv2d, Device, LayerNorm, Linear, Op, Plan, PlannedLaunch, Simulator, Softmax, Tensor,
    View, f16,
};

use crate::support::{Outcome, Place, Purpose, Rig, Samples, Suite};

/// Each with its SMs, and the most KiB of shared memory that a block can have.
const GPUS: [(&str, u32, u32); 4] =
    [("A100", 108, 163), ("RTX 3060", 28, 99), ("RTX 4090", 128, 99), ("Orin Nano", 8, 163)];

pub fn register(suite: &mut Suite) {
    let once = |place: Place| !place.on_gpu && place.arch == Arch::Sm80;
    suite.add_where("products_fill_the_sms", once, |_| on_each(products_fill_the_sms));
    suite.add_where("attention_fills_the_sms", once, |_| on_each(attention_fills_the_sms));
    suite.add_where("rows_and_images_fill_the_sms", once, |_| on_each(rows_and_images_fill_the_sms));
    let all = suite.samples();
    suite.add_where("the_sample_calls_are_right_on_an_a100", once, move |rig| {
        let device = open(GPUS[0]);
        let rig = &Rig { stream: device.stream()?, device, random: rig.random.clone(), ..*rig };
        all.iter().try_for_each(|(_, calls)| calls(&Samples { rig, purpose: Purpose::Check }))
    });
}

fn open((_, sms, kib): (&str, u32, u32)) -> Device {
    Simulator::new(Arch::Sm80)
        .sm_count(NonZeroU32::new(sms).unwrap())
        .shared_bytes_per_block(kib << 10)
        .open()
}

struct Gpu {
    name: &'static str,
    device: Device,
    row: Tensor<f16, 1>,
}

fn on_each(test: fn(&Gpu) -> Outcome) -> Outcome {
    GPUS.into_iter().try_for_each(|gpu| {
        let device = open(gpu);
        test(&Gpu { name: gpu.0, row: device.stream()?.zeros([1 << 17])?, device })
    })
}

impl Gpu {
    /// One row, repeated.
    fn tensor<const R: usize>(&self, shape: [usize; R]) -> Outcome<View<'_, f16, R>> {
        Ok(self.row.view().slice(0, ..shape[R - 1])?.broadcast(shape)?)
    }

    /// Requires that the launches of a large call fit the GPU, and that the one of this `kernel` keeps it busy.
    fn judge<'a>(&self, plan: &'a Plan, kernel: &str) -> &'a PlannedLaunch {
        let (properties, name) = (self.device.properties(), self.name);
        assert!(plan.warnings.is_empty() && plan.launches.len() <= 4, "{name}: {plan}");
        assert!(
            plan.launches.iter().all(|it| it.shared_bytes <= properties.shared_bytes_per_block),
            "{name}: {plan}"
        );
        let main = plan.launches.iter().filter(|it| it.kernel.contains(kernel)).max_by_key(|it| it.blocks);
        let main = main.unwrap_or_else(|| panic!("{name} has no {kernel}: {plan}"));
        // At least two thirds of the SMs' turns have a block. The wide tile is so much faster that half will do.
        let sixths = if main.kernel.contains("wide") { 3 } else { 4 };
        assert!(
            6 * main.blocks >= sixths * main.blocks.next_multiple_of(properties.sm_count),
            "{name}: {plan}"
        );
        main
    }
}

fn products_fill_the_sms(gpu: &Gpu) -> Outcome {
    for [n, k] in [[4096, 4096], [6144, 4096], [4096, 14336], [28672, 4096], [128_256, 2048]] {
        for m in [1, 16, 64, 200, 512, 4096] {
            let plan = Linear::new(gpu.tensor([m, k])?, gpu.tensor([n, k])?).plan(gpu.tensor([m, n])?)?;
            let main = gpu.judge(&plan, if m == 1 { "gemv" } else { "gemm_sm80" });
            // A few rows waste no tall tile, and many take neither a short one nor a split.
            assert!(m != 16 || main.kernel.contains("m16"), "{}: {plan}", gpu.name);
            let is_tall = main.kernel.contains("square") || main.kernel.contains("wide");
            assert!(m < 4096 || is_tall && plan.launches.len() == 1, "{}: {plan}", gpu.name);
        }
    }
    Ok(())
}

fn attention_fills_the_sms(gpu: &Gpu) -> Outcome {
    for ([batch, queries, keys], kernel) in
        [([4, 4096, 4096], "attention_sm80"), ([1, 1, 32_768], "decode"), ([64, 1, 2048], "decode")]
    {
        let (q, kv) = (gpu.tensor([batch, queries, 32, 128])?, gpu.tensor([batch, keys, 8, 128])?);
        gpu.judge(&Attention::new(q, kv, kv).causal().plan(q)?, kernel);
    }
    Ok(())
}

fn rows_and_images_fill_the_sms(gpu: &Gpu) -> Outcome {
    for shape @ [_, width] in [[65_536, 768], [16_384, 4096], [4096, 16_384], [1024, 128_256]] {
        let x = gpu.tensor(shape)?;
        gpu.judge(&LayerNorm::new(x, gpu.tensor([width])?).plan(x)?, "layer_norm");
        gpu.judge(&Softmax::new(x).plan(x)?, "softmax");
    }
    let (stream, shape) = (gpu.device.stream()?, [32, 28, 28, 128]);
    for groups in [1, 128] {
        let (x, filters) = (gpu.tensor(shape)?, stream.zeros([128, 3, 3, 128 / groups])?);
        gpu.judge(&Conv2d::new(x, &filters).groups(groups).padding([1, 1]).plan(x)?, "conv");
    }
    Ok(())
}
