//! The ops on images.

mod calibration;
mod conv;
mod group_norm;
mod oracles;
mod pool2d;
mod preprocess;
mod resize;

use ferrokern::Element;
use proptest::prelude::*;

use crate::support::{Guarded, Placement, Rig, Suite};

const PACKED: Placement = Placement::PACKED;

pub fn register(suite: &mut Suite) {
    calibration::register(suite);
    conv::register(suite);
    group_norm::register(suite);
    oracles::register(suite);
    pool2d::register(suite);
    preprocess::register(suite);
    resize::register(suite);
}

/// Seeded values: between -2 and 2 for a float, and over its whole range for a byte.
fn random<T: Element, const R: usize>(rig: &Rig, shape: [usize; R], placement: Placement) -> Guarded<T, R> {
    let (mut random, largest) = (rig.random.borrow_mut(), if T::NAME == "i8" { 128.0 } else { 2.0 });
    rig.tensor(shape, placement, |_| largest * (2.0 * random.f32() - 1.0))
}

/// Few and ragged, or whole vectors.
fn channels() -> impl Strategy<Value = usize> {
    prop_oneof![1..20usize, (1..6usize).prop_map(|n| 16 * n)]
}
