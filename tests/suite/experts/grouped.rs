use ferrokern::{
    Activation, ExpertWeights, Float, GroupedLinear, Op, QuantizedExperts, QuantizedWeight, bf16, e4m3, f16,
};
use proptest::collection::vec;
use proptest::prelude::*;

use super::{FLOAT, FP8, Kind, PACKED, Q4_0, Weights, columns_for_panels, starts};
use crate::quantized::checkpoints::{Checkpoint, Format, awkward_k, formats};
use crate::support::{Outcome, Placement, Rig, Suite, assert_refused, bits, huge};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, any_grouped_product; f16 bf16);
    suite.add("grouped_tiles_of_every_height", tiles_of_every_height);
    suite.add("a_tile_is_as_tall_as_its_group", a_tile_is_as_tall_as_its_group);
    suite.add("grouped_products_in_every_format", every_format);
    suite.add("a_block_of_the_gemv_takes_two_panels", two_panels);
    suite.add("experts_hold_the_values_of_their_parts", experts_hold_the_values_of_their_parts);
    suite.add_huge("grouped_rows_past_i32", rows_past_i32);
}

#[derive(Clone, Copy, Debug)]
struct Case {
    kind: Kind,
    /// The output's columns, and K.
    sizes: [usize; 2],
    gated: bool,
    is_biased: bool,
    activation: Activation,
    /// Of the input and the output.
    placements: [Placement; 2],
}

impl Case {
    fn plain(kind: Kind, sizes: [usize; 2], gated: bool) -> Self {
        let activation = if gated { Activation::Silu } else { Activation::Identity };
        Self { kind, sizes, gated, is_biased: gated, activation, placements: [PACKED; 2] }
    }

    /// The groups have `lengths`, with `margin` rows before and after them that must stay as they are.
    fn check<T: Float>(self, rig: &Rig, margin: usize, lengths: &[usize]) -> Outcome {
        let Self { kind, sizes: [n, k], gated, placements: [from, to], .. } = self;
        let (rows, starts) = (2 * margin + lengths.iter().sum::<usize>(), starts(rig, margin, lengths)?);
        let weights = Weights::<T>::new(rig, kind, [lengths.len(), 1 + usize::from(gated), n, k])?
            .biased(rig, self.is_biased);
        let (x, quantized) = (rig.random::<T, 2>([rows, k], from), rig.random::<e4m3, 2>([rows, k], from));
        let scales = rig.random([rows, k.div_ceil(128)], from);
        let op = match kind {
            Kind::BlockScaled(_) => GroupedLinear::block_scaled(&quantized, &scales, &starts, weights.view()),
            _ => GroupedLinear::new(&x, &starts, weights.view()),
        };
        let op = if gated { op.gated() } else { op }.activation(self.activation);
        let output = || rig.tensor([rows, n], to, |index| index as f32 % 7.0);
        rig.check_kernels(&op, output, rows * n * k < 1 << if rig.on_gpu { 28 } else { 20 }).map(drop)
    }
}

fn any_grouped_product<T: Float>(rig: &Rig) -> Outcome {
    let kind =
        prop_oneof![Placement::any().prop_map(Kind::Float), Placement::any().prop_map(Kind::BlockScaled)];
    let size = || prop_oneof![0..20usize, 1..200usize, (1..12usize).prop_map(|it| 16 * it)];
    let activation = prop::sample::select(crate::bias_activation::ACTIVATIONS.to_vec());
    let case = (kind, [size(), size()], any::<[bool; 2]>(), activation, [Placement::any(), Placement::any()]);
    let case = case.prop_map(|(kind, sizes, [gated, is_biased], activation, placements)| Case {
        kind,
        sizes,
        gated,
        is_biased,
        activation,
        placements,
    });
    let cases = (case, 0..3usize, vec(prop_oneof![0..3usize, 0..20usize, 0..100usize], 1..5));
    rig.for_all(T::NAME.len() as u64, rig.runs(20, 200) as u32, cases, |(case, margin, lengths)| {
        case.check::<T>(rig, *margin, lengths)
    })
}

/// Each height meets groups that are empty, that end inside a warp's rows, and that take several tiles.
fn tiles_of_every_height(rig: &Rig) -> Outcome {
    let mut few = [1; 24];
    (few[2], few[5]) = (0, 140);
    let small: [(&[usize], [usize; 2]); 5] = [
        (&few, [72, 128]),
        (&[0, 70, 33, 16], [136, 400]),
        (&[131, 0, 77], [264, 400]),
        (&[140, 130], [72, 128]),
        (&[300, 130], [200, 400]),
    ];
    let large: [(&[usize], [usize; 2]); 2] =
        [(&[3000, 0, 1, 777, 256], [1536, 2048]), (&[2; 24], [720, 2880])];
    for (lengths, sizes) in rig.cases(&small, &large) {
        for (kind, gated) in [(FLOAT, false), (FLOAT, true), (FP8, false), (FP8, true)] {
            Case::plain(kind, sizes, gated).check::<bf16>(rig, 1, lengths)?;
        }
    }
    Ok(())
}

/// On Hopper each multiple of 8 rows has a main loop of its own. The last group takes two bands.
fn a_tile_is_as_tall_as_its_group(rig: &Rig) -> Outcome {
    let lengths = Vec::from_iter((1..=21).map(|eights| 8 * eights - eights % 8));
    Case::plain(FLOAT, [24, 72], true).check::<f16>(rig, 1, &lengths)?;
    let ragged = Case {
        placements: [PACKED, Placement::RAGGED],
        is_biased: true,
        ..Case::plain(FLOAT, [37, 8], false)
    };
    ragged.check::<bf16>(rig, 1, &[161, 1290])
}

fn every_format(rig: &Rig) -> Outcome {
    for (index, format) in formats().enumerate() {
        let (kind, gated) = (Kind::Stored(format), index % 2 == 0);
        let whole_atoms = awkward_k(format, 160).next_multiple_of(64);
        Case::plain(kind, [16, whole_atoms], gated).check::<bf16>(rig, 0, &[3, 0, 10])?;
        Case::plain(kind, [24, whole_atoms], !gated).check::<bf16>(rig, 1, &[66, 5])?;
        Case::plain(kind, [5, awkward_k(format, 40)], gated).check::<f16>(rig, 0, &[2, 1, 1])?;
    }
    // The GEMV swaps its halves, where K ends inside a step and where it does not.
    for k in [224, 1792] {
        Case::plain(Q4_0, [32, k], true).check::<f16>(rig, 0, &[1, 3])?;
    }
    // Its warps take unequal numbers of whole steps.
    Case::plain(Q4_0, [32, 1664], true).check::<f16>(rig, 0, &[3, 0, 10])?;
    // Only the portable loader or a gather can read this input.
    Case { placements: [Placement::RAGGED; 2], ..Case::plain(Q4_0, [32, 192], true) }.check::<f16>(
        rig,
        0,
        &[1, 3],
    )
}

/// The last group takes two tiles. The values of K give a block two, three and four warps.
fn two_panels(rig: &Rig) -> Outcome {
    const LENGTHS: [usize; 4] = [3, 0, 1, 10];
    let n = columns_for_panels(rig, LENGTHS.len());
    for (k, warps) in [(768, 2), (1152, 3), (2048, 4)] {
        let (weights, starts) = (Weights::<f16>::new(rig, Q4_0, [4, 1, n, k])?, starts(rig, 0, &LENGTHS)?);
        let (x, output) = (rig.blank::<f16, 2>([14, k], PACKED), rig.blank([14, n], PACKED));
        let gemv = GroupedLinear::new(&x, &starts, weights.view()).plan(&output)?.launches.pop().unwrap();
        assert_eq!((gemv.blocks as usize, gemv.threads), (5 * n / 32, 32 * warps));
        Case::plain(Q4_0, [n / 2, k], true).check::<f16>(rig, 1, &LENGTHS)?;
    }
    for (index, format) in formats().enumerate() {
        Case::plain(Kind::Stored(format), [n >> (index % 2), 256], index % 2 == 1)
            .check::<bf16>(rig, 0, &LENGTHS)?;
    }
    Ok(())
}

fn experts_hold_the_values_of_their_parts(rig: &Rig) -> Outcome {
    for format in [Format::ActOrder(32), Format::Awq(32), Format::Gguf(ferrokern::GgufType::Q6_K)] {
        let all = Vec::from_iter(
            (0..6).map(|i| Checkpoint::random(rig, format, [9 + i % 2, 256]).reordered(i as u64 / 2)),
        );
        let stored = Vec::from_iter(all.iter().map(Checkpoint::stored));
        let experts = QuantizedExperts::<f16>::load(&rig.stream, &Vec::from_iter(stored.chunks(2)))?;
        let apart = stored
            .chunks(2)
            .map(|parts| QuantizedWeight::<f16>::load(&rig.stream, parts)?.dequantize(&rig.stream));
        assert_eq!(experts.shape(), [3, 19, 256]);
        let (expected, each) =
            (apart.collect::<Result<Vec<_>, _>>()?.concat(), Vec::from_iter(stored.chunks(2)));
        assert!(bits(&experts.dequantize(&rig.stream)?) == bits(&expected));

        let mut grown = QuantizedExperts::<f16>::with_capacity(&rig.stream, 4, &each[..1])?;
        grown.extend(&rig.stream, &each[1..])?;
        assert_refused(grown.extend(&rig.stream, &each[1..]), "Shape", &["extend", "room"]);
        assert!(bits(&grown.dequantize(&rig.stream)?) == bits(&expected));
    }
    Ok(())
}

fn rows_past_i32(rig: &Rig) -> Outcome {
    let (x, starts) = (huge::ending_in(rig, |_| 0.25)?, starts(rig, 0, &[huge::ROWS - 2, 2])?);
    let weights = rig
        .tensor::<f16, 3>([2, huge::WIDTH, huge::WIDTH], PACKED, |index| (index / huge::WIDTH.pow(2)) as f32);
    let mut output = rig.stream.zeros([huge::ROWS, huge::WIDTH])?;
    GroupedLinear::new(&x, &starts, ExpertWeights::new(&weights)).launch(&rig.stream, &mut output)?;
    huge::assert_rows(rig, output.view(), 0.0, |_| 1024.0)
}
