//! Other libraries' streams and memory, used where they are.

mod borrowed;
#[cfg(feature = "cudarc")]
mod cudarc;
#[cfg(feature = "cust")]
mod cust;
mod raw;

pub use borrowed::{Borrowed, BorrowedMut};
#[cfg(feature = "cust")]
pub use cust::CustElement;
