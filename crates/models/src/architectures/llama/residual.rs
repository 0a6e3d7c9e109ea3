//! The residual stream of one forward pass.

use ferrokern::{BiasActivation, Communicator, Float, Op, Result, RmsNorm, Stream, Tensor};

use super::LlamaSettings;
use crate::decoder::{Input, Product, Projection};

/// A block's output joins the stream in the kernel of the next block's norm. In the epilogue of its product, that would
/// add 1.5 µs to each product of a decode step on an H200. Only the GEMV of one token takes both the norm and the
/// addition, which spares that kernel.
pub struct Residual<'a, T> {
    stream: &'a Stream,
    settings: &'a LlamaSettings,
    communicator: Option<&'a Communicator>,
    hidden: &'a mut Tensor<T, 2>,
    branch: &'a mut Tensor<T, 2>,
    /// Whether `branch` has yet to be added to `hidden`.
    is_pending: bool,
    /// Whether products with float weights take the norms and the additions.
    is_fused: bool,
}

impl<'a, T: Float> Residual<'a, T> {
    pub fn new(
        stream: &'a Stream,
        settings: &'a LlamaSettings,
        communicator: Option<&'a Communicator>,
        hidden: &'a mut Tensor<T, 2>,
        branch: &'a mut Tensor<T, 2>,
    ) -> Self {
        // Fusing rounds less. Under batch invariance one token must be rounded as several are, and a router's choice
        // between close experts should fall as in transformers.
        let is_fused = hidden.shape()[0] == 1
            && communicator.is_none()
            && settings.mixture.is_none()
            && !(settings.has_post_norms || settings.one_plus_weight || stream.device().is_batch_invariant());
        Self { stream, settings, communicator, hidden, branch, is_pending: false, is_fused }
    }

    /// The product of `projection` with its norm. If that takes a kernel of its own, it queues that into `input`.
    pub fn project<'b>(
        &'b mut self,
        weight: &'b Tensor<T, 1>,
        projection: &'b Projection<T>,
        input: &'b mut Input<T>,
    ) -> Result<Product<'b, T>> {
        if self.is_fused && projection.is_float() && !self.is_pending {
            return Ok(projection.of_rms_norm(self.hidden, weight, self.settings.epsilon));
        }
        self.normalize(weight, input)?;
        Ok(projection.of(input))
    }

    /// Queues its norm, as the `input` of a block.
    pub fn normalize(&mut self, weight: &Tensor<T, 1>, input: &mut Input<T>) -> Result<()> {
        let norm = if std::mem::take(&mut self.is_pending) {
            RmsNorm::new(&*self.branch, weight).residual_in_place(&mut *self.hidden)
        } else {
            RmsNorm::new(&*self.hidden, weight)
        };
        input.normalize(self.stream, self.settings.norm(norm))
    }

    /// Adds the output of that block, through its `post_norm` if it has one. `write` queues this rank's term of it.
    pub fn add(
        &mut self,
        write: impl FnOnce(&mut Tensor<T, 2>) -> Result<()>,
        post_norm: Option<&Tensor<T, 1>>,
    ) -> Result<()> {
        write(self.branch)?;
        if let Some(communicator) = self.communicator {
            communicator.all_reduce(self.stream, &mut *self.branch)?;
        }
        self.is_pending = true;
        let Some(weight) = post_norm else { return Ok(()) };
        self.settings.norm(RmsNorm::in_place(weight)).launch(self.stream, &mut *self.branch)
    }

    /// [`add`](Self::add), for a block that ends in `product`.
    pub fn add_product(&mut self, product: Product<T>, post_norm: Option<&Tensor<T, 1>>) -> Result<()> {
        let stream = self.stream;
        if self.is_fused && product.is_float() {
            return product.add_to(stream, self.hidden);
        }
        self.add(|rows| product.launch(stream, rows), post_norm)
    }

    /// The sum of all that was added.
    pub fn finish(self) -> Result<&'a Tensor<T, 2>> {
        if self.is_pending {
            BiasActivation::in_place().residual(&*self.branch).launch(self.stream, &mut *self.hidden)?;
        }
        Ok(self.hidden)
    }
}
