//! Graphs in which one of Hopper's products prefetches the next one's weight. The simulator checks each prefetch
//! against the weight's bounds.

use ferrokern::conformance::{Cluster, Shape, Tiling, with_chooser};
use ferrokern::{Linear, MatMul, Op, RmsNorm, Stream, Tensor, bf16};

use super::PACKED;
use crate::support::{Outcome, Place, Placement, Rig, Suite, bits};

pub fn register(suite: &mut Suite) {
    suite.add_where(
        "a_prefetch_stays_inside_the_next_weight",
        Place::hopper,
        a_prefetch_stays_inside_the_next_weight,
    );
}

/// The first product's K fits its stages, or does not. The second's weight ends inside a block's chunk, and is packed,
/// turned, or has gaps that must not be read.
fn a_prefetch_stays_inside_the_next_weight(rig: &Rig) -> Outcome {
    let (stream, sms) = (&rig.stream, rig.device.properties().sm_count as usize);
    let [m, hidden, n] = [3, 16 * sms + 8, 1032];
    let (gains, turned) = (rig.random::<bf16, 1>([hidden], PACKED), rig.random([hidden, n], PACKED));
    let [packed, strided] = [PACKED, Placement::STRIDED].map(|placement| rig.random([n, hidden], placement));
    let tall = |shape: &Shape, _| Tiling::new(shape, [128, 64], 1, Cluster::Single);
    for k in [128, 2112] {
        let [x, first] = [m, hidden].map(|rows| rig.random::<bf16, 2>([rows, k], PACKED));
        for second in [packed.view().transpose(), turned.view(), strided.view().transpose()] {
            let mut between = stream.zeros([m, hidden])?;
            let mut layers = |stream: &Stream, output: &mut Tensor<bf16, 2>| {
                with_chooser(tall, || {
                    Linear::new(&x, &first).launch(stream, &mut between)?;
                    RmsNorm::in_place(&gains).launch(stream, &mut between)?;
                    MatMul::new(&between, second).launch(stream, output)
                })
            };
            let (mut launched, mut replayed) = (stream.zeros([m, n])?, stream.zeros([m, n])?);
            layers(stream, &mut launched)?;
            stream.capture(|stream| layers(stream, &mut replayed))?.replay()?;
            assert!(bits(&stream.download(&replayed)?) == bits(&stream.download(&launched)?));
        }
    }
    Ok(())
}
