//! The residual stream of one forward pass.

use ferrokern::{BiasActivation, Communicator, Float, Op, Result, RmsNorm, Stream, Tensor};

use super::LlamaSettings;
use crate::decoder::Input;

/// A block's output joins the stream in the kernel of the next block's norm. In the epilogue of its product, that would
/// add 1.5 µs to each product of a decode step on an H200.
pub struct Residual<'a, T> {
    stream: &'a Stream,
    settings: &'a LlamaSettings,
    communicator: Option<&'a Communicator>,
    hidden: &'a mut Tensor<T, 2>,
    branch: &'a mut Tensor<T, 2>,
    /// Whether `branch` has yet to be added to `hidden`.
    is_pending: bool,
}

impl<'a, T: Float> Residual<'a, T> {
    pub fn new(
        stream: &'a Stream,
        settings: &'a LlamaSettings,
        communicator: Option<&'a Communicator>,
        hidden: &'a mut Tensor<T, 2>,
        branch: &'a mut Tensor<T, 2>,
    ) -> Self {
        Self { stream, settings, communicator, hidden, branch, is_pending: false }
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

    /// The sum of all that was added.
    pub fn finish(self) -> Result<&'a Tensor<T, 2>> {
        if self.is_pending {
            BiasActivation::in_place().residual(&*self.branch).launch(self.stream, &mut *self.hidden)?;
        }
        Ok(self.hidden)
    }
}
