use ferrokern::{Float, Op, Transpose, bf16, f16};

use crate::support::{Outcome, Place, Placement, Rig, Suite, bits};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, shapes);
    for_floats!(suite, batches_in_any_placement);
    suite.add("keeps_every_bit_pattern", keeps_every_bit_pattern);
    suite.add("bad_arguments", bad_arguments);
    suite.add_where("more_tiles_than_a_grid_axis_holds", Place::gpu, more_tiles_than_a_grid_axis_holds);
}

fn check<T: Float>(rig: &Rig, [rows, columns]: [usize; 2]) -> Outcome {
    let x = rig.random::<T, 2>([rows, columns], Placement::PACKED);
    rig.check(&Transpose::new(&x), [columns, rows], Placement::PACKED).map(drop)
}

fn shapes<T: Float>(rig: &Rig) -> Outcome {
    let small =
        [[0, 128], [128, 0], [1, 1], [1, 300], [300, 1], [63, 65], [128, 128], [136, 264], [129, 127]];
    rig.cases(&small, &[[4096, 2048], [2049, 4095]]).into_iter().try_for_each(|shape| check::<T>(rig, shape))
}

fn batches_in_any_placement<T: Float>(rig: &Rig) -> Outcome {
    let placements = [Placement::PACKED, Placement::SHIFTED, Placement::STRIDED, Placement::RAGGED];
    for (from, to) in placements.into_iter().zip(placements.into_iter().cycle().skip(1)) {
        let x = rig.random::<T, 4>([2, 3, 24, 72], from);
        rig.check(&Transpose::new(&x), [2, 3, 72, 24], to)?;
    }
    Ok(())
}

fn keeps_every_bit_pattern(rig: &Rig) -> Outcome {
    let patterns: Vec<f16> = (0..=u16::MAX).map(f16::from_bits).collect();
    let (x, mut y) = (rig.stream.upload(&patterns, [128, 512])?, rig.stream.zeros([512, 128])?);
    Transpose::new(&x).launch(&rig.stream, &mut y)?;
    assert!(bits(&rig.stream.download(y.view().transpose())?) == bits(&patterns));
    Ok(())
}

fn bad_arguments(rig: &Rig) -> Outcome {
    let x = rig.constant::<f32, 2>([4, 6], 1.0);
    rig.refuses(&Transpose::new(&x), [4, 6], "Shape", &["Transpose", "`output`", "[4, 6]", "[6, 4]"])?;
    rig.refuses(&Transpose::new(x.view().transpose()), [4, 6], "Layout", &["`input`", "[1, 6]"])
}

fn more_tiles_than_a_grid_axis_holds(rig: &Rig) -> Outcome {
    check::<f16>(rig, [8_388_609, 2])?;
    check::<f16>(rig, [2, 8_388_609])
}
