//! Tensors that hold all of a layer's experts. They are made to look like a module for each expert.

use super::{Checkpoint, Entry};
use crate::{Error, Result};

/// A tensor of `[experts, rows, ...]` in each layer.
pub struct Stack<'a> {
    /// The end of its name, after that of the layer.
    pub suffix: &'a str,
    pub shape: &'a [usize],
    /// What each expert's rows are cut into, as names such as `gate_proj.weight`.
    pub parts: &'a [&'a str],
    /// Whether the parts' rows alternate.
    pub is_interleaved: bool,
}

impl Checkpoint {
    /// Replaces each such tensor with its parts, as `mlp.experts.{expert}.{part}` of its layer.
    pub(crate) fn unstack(&mut self, Stack { suffix, shape, parts, is_interleaved }: Stack) -> Result<()> {
        for name in Vec::from_iter(self.tensors.keys().filter(|name| name.ends_with(suffix)).cloned()) {
            let (whole, layer) =
                (self.find(&name, shape)?.stored.clone(), &name[..name.len() - suffix.len()]);
            let (experts, rows) = (shape[0], shape[1] / parts.len());
            for (expert, index) in (0..experts * parts.len()).map(|it| (it / parts.len(), it % parts.len())) {
                let own = whole.part(1, experts, expert..expert + 1);
                let mut stored =
                    own.part(if is_interleaved { rows } else { 1 }, parts.len(), index..index + 1);
                stored.shape = [&[rows], &shape[2..]].concat();
                let (part, entry) = (
                    format!("{layer}mlp.experts.{expert}.{}", parts[index]),
                    Entry { stored, shift: None, is_used: false.into() },
                );
                if let Some(other) = self.tensors.insert(part, entry) {
                    let cause =
                        format!("it has an expert twice, as `{}` and in `{}`", other.stored.name, whole.name);
                    return Err(Error::Malformed { path: self.path.clone(), cause });
                }
            }
            self.tensors.remove(&name);
        }
        Ok(())
    }
}
