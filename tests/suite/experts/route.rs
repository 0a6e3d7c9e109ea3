use approx::assert_relative_eq;
use ferrokern::{Float, Op, Route, View, bf16, f16};
use proptest::prelude::*;

use super::PACKED;
use crate::support::{Outcome, Placement, Rig, Suite};

pub fn register(suite: &mut Suite) {
    for_floats!(suite, any_routing);
    suite.add("each_router_gives_its_known_weights", each_router_gives_its_known_weights);
    suite.add("ties_go_to_the_lower_expert", ties_go_to_the_lower_expert);
}

/// The options of a router.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub experts: usize,
    pub k: usize,
    groups: [usize; 2],
    /// The sigmoid, after top-k, renormalised, and with a correction.
    flags: [bool; 4],
}

impl Routing {
    /// With groups of up to `largest` experts.
    pub fn any(largest: usize) -> impl Strategy<Value = Self> {
        let groups = prop_oneof![Just(1usize), 1..4usize, Just(8), Just(32)];
        (groups, prop_oneof![2..4usize, 2..=largest], any::<[usize; 2]>(), any::<[bool; 4]>()).prop_map(
            move |(groups, size, [kept, k], flags)| {
                let (groups, kept) = (groups.min(largest), 1 + kept % groups.min(largest));
                Self {
                    experts: groups * size,
                    k: 1 + k % (kept * size).min(largest),
                    groups: [groups, kept],
                    flags,
                }
            },
        )
    }

    pub fn route<'a, T: Float>(self, logits: View<'a, T, 2>, correction: View<'a, f32, 1>) -> Route<'a, T> {
        let options: [&dyn Fn(Route<'a, T>) -> Route<'a, T>; 4] =
            [&Route::sigmoid, &Route::after_top_k, &Route::renormalize, &|it| it.correction_bias(correction)];
        let plain = Route::new(logits, self.k).groups(self.groups[0], self.groups[1]).scale(1.5);
        options
            .iter()
            .zip(self.flags)
            .fold(plain, |route, (option, is_on)| if is_on { option(route) } else { route })
    }
}

/// The ids are held against the reference, and the weights against the naive kernel's. The layers' tests hold the
/// weights against the reference too.
fn any_routing<T: Float>(rig: &Rig) -> Outcome {
    let cases = (Routing::any(32), 0..rig.runs(7, 300), [Placement::any(), Placement::any()]);
    rig.for_all(
        size_of::<T>() as u64,
        40,
        cases,
        |&(routing @ Routing { experts, k, .. }, tokens, [from, to])| {
            let (logits, correction) =
                (rig.random::<T, 2>([tokens, experts], from), rig.random([experts], from));
            let route = routing.route(logits.view(), correction.view());
            rig.check(&route, [tokens, k], to)?;
            let [mut tuned, mut naive] =
                [(); 2].map(|()| (rig.blank([tokens, k], to), rig.blank([tokens, k], PACKED)));
            route.weights(tuned.0.view_mut()).launch(&rig.stream, tuned.1.view_mut())?;
            route.weights(naive.0.view_mut()).launch_naive(&rig.stream, naive.1.view_mut())?;
            if tuned.1.download(rig)? == naive.1.download(rig)? {
                assert_relative_eq!(
                    tuned.0.download(rig)?[..],
                    naive.0.download(rig)?[..],
                    max_relative = 1e-5
                );
            }
            Ok(())
        },
    )
}

/// Requires these ids and weights from both kernels.
#[track_caller]
fn gives(rig: &Rig, route: Route<f32>, ids: &[i32], weights: &[f32]) -> Outcome {
    assert_eq!(rig.check(&route, [1, ids.len()], PACKED)?, ids);
    for is_naive in [false, true] {
        let (mut chosen, mut got) = (rig.stream.zeros([1, ids.len()])?, rig.stream.zeros([1, ids.len()])?);
        let route = route.weights(&mut got);
        if is_naive {
            route.launch_naive(&rig.stream, &mut chosen)
        } else {
            route.launch(&rig.stream, &mut chosen)
        }?;
        assert_relative_eq!(rig.stream.download(&got)?[..], weights, max_relative = 1e-5);
    }
    Ok(())
}

fn each_router_gives_its_known_weights(rig: &Rig) -> Outcome {
    // The softmax of these is each number over 25, and the sigmoid each over one more than itself.
    let logits = rig.values([1, 6], &[1.0f32, 9.0, 4.0, 3.0, 1.0, 7.0].map(f32::ln));
    let route = Route::new(&logits, 2);
    gives(rig, route, &[1, 5], &[0.36, 0.28])?;
    gives(rig, route.renormalize(), &[1, 5], &[9.0 / 16.0, 7.0 / 16.0])?;
    gives(rig, route.after_top_k().scale(-16.0), &[1, 5], &[-9.0, -7.0])?;
    gives(rig, route.sigmoid(), &[1, 5], &[0.9, 0.875])?;
    // The first group has the best expert, and the second the best two.
    gives(rig, route.sigmoid().groups(3, 1), &[1, 0], &[0.9, 0.5])?;
    let bias = rig.values([6], &[0.0, 0.0, 0.0, 0.1, 0.0, 0.0]);
    let deepseek = route.sigmoid().correction_bias(&bias).groups(3, 1).renormalize().scale(1.55);
    gives(rig, deepseek, &[3, 2], &[0.75, 0.8])
}

fn ties_go_to_the_lower_expert(rig: &Rig) -> Outcome {
    let logits = rig.tensor([1, 1024], PACKED, |expert| [-1.0, -0.0, 0.0][expert % 50 / 24]);
    let ids = Vec::from_iter((24..50).chain(74..80));
    gives(rig, Route::new(&logits, 32).renormalize(), &ids, &[1.0 / 32.0; 32])?;
    let (equal, bias) = (rig.constant([1, 256], 0.0), rig.constant([256], 0.25));
    gives(rig, Route::new(&equal, 2).sigmoid().correction_bias(&bias).groups(8, 4), &[0, 1], &[0.5; 2])?;
    let masked = rig.values([1, 3], &[f32::NEG_INFINITY, f32::NEG_INFINITY, 5.0]);
    gives(rig, Route::new(&masked, 3), &[2, 0, 1], &[1.0, 0.0, 0.0])
}
