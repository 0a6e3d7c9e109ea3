//! What the networks on images have in common.

use ferrokern::{Stream, Tensor, ViewMut};

/// The channels of a network's input. The last is zero, which lets the first layer copy aligned pixels.
pub const PIXEL_CHANNELS: usize = 4;

/// Where a batch's input goes, as `[images, height, width, 4]`.
pub enum Pixels<'a, T> {
    /// Normalised floats.
    Float(ViewMut<'a, T, 4>),
    /// The same, over this scale.
    Int8(ViewMut<'a, i8, 4>, f32),
}

/// A network with the buffers for a batch of one shape. Its launch allocates nothing, so it can be captured.
pub trait ImageBatch<T> {
    /// Its input, which a launch leaves as it is.
    fn pixels(&mut self) -> Pixels<'_, T>;

    /// Queues the network, and returns its output of `[images, classes]`.
    fn launch(&mut self, stream: &Stream) -> ferrokern::Result<&Tensor<f32, 2>>;
}
