//! In a capture, has the previous product prefetch the start of this one's weight.

use ferrokern_kernels::gemm::{Access, Problem, sm90};

use super::problem::Call;
use crate::ops::Launcher;

/// For each SM. A smaller weight arrives during its own kernel's start, and prefetching it costs 0.25 µs on an H100.
const LEAST_BYTES: usize = 32 << 10;
/// On that card this is half of L2, and more gains nothing.
const MOST_BYTES: usize = 192 << 10;

/// Follows the launch of one of Hopper's kernels for `call`, whose weight is settled.
pub fn request(call: &Call, launcher: &Launcher) {
    let Problem { b, k, format, .. } = &call.problem;
    let is_packed = b.line_stride == if b.access == Access::MnMajor { b.rows } else { *k };
    let (bytes, sms) =
        ((b.rows * call.element_bytes as usize).saturating_mul(*k), launcher.properties().sm_count as usize);
    if !format.has_weight() && is_packed && bytes >= sms * LEAST_BYTES {
        let bytes = bytes.min(sms * MOST_BYTES);
        let amend = |params: &mut sm90::Params| params.next_weight.set(b.address, bytes as u32);
        launcher.lend_to_earlier(b.address, bytes, amend);
    }
}
