//! Other libraries' streams and memory, used where they are.

mod borrowed;
mod cudarc;
#[cfg(feature = "cust")]
mod cust;
mod raw;

pub use borrowed::{Borrowed, BorrowedMut};
#[cfg(feature = "cust")]
pub use cust::CustElement;
