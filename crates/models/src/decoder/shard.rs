//! Tensor parallelism: the part of a model that one rank holds, and what the ranks settle between them.

use std::ops::Range;

use ferrokern::{Communicator, Stream};

use super::Dimensions;
use crate::{Error, Result};

/// One rank among several. The default is the only one, which holds the whole model.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shard {
    pub rank: usize,
    pub ranks: usize,
}

impl Default for Shard {
    fn default() -> Self {
        Self { rank: 0, ranks: 1 }
    }
}

impl Shard {
    pub fn of(communicator: &Communicator) -> Self {
        Self { rank: communicator.rank(), ranks: communicator.ranks() }
    }

    /// This rank's equal share of `count` things, which an error calls `what`.
    pub fn share(self, count: usize, what: &str) -> Result<Range<usize>> {
        if !count.is_multiple_of(self.ranks) {
            return Err(self.refuse(format!("that does not divide its {count} {what}")));
        }
        let each = count / self.ranks;
        Ok(self.rank * each..(self.rank + 1) * each)
    }

    /// The KV heads that this rank's query heads read. If there are fewer than ranks, several ranks hold each.
    pub fn kv_heads(self, Dimensions { kv_heads, .. }: Dimensions) -> Result<Range<usize>> {
        if !self.ranks.is_multiple_of(kv_heads) {
            return self.share(kv_heads, "KV heads, and is no multiple of them");
        }
        let head = self.rank / (self.ranks / kv_heads);
        Ok(head..head + 1)
    }

    pub fn refuse(self, cause: String) -> Error {
        Error::TensorParallel { ranks: self.ranks, cause }
    }
}

/// The least of the ranks' `count`s, which are below 2³¹.
pub(crate) fn least(communicator: &Communicator, stream: &Stream, count: usize) -> Result<usize> {
    let mut all = stream.zeros([communicator.ranks()])?;
    communicator.all_gather(stream, &stream.upload(&[count as i32], [1])?, &mut all)?;
    Ok(stream.download(&all)?.into_iter().fold(count, |least, other| least.min(other as usize)))
}
