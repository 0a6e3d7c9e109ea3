//! Reports a bad index that only the device can see. The stream's next synchronisation returns it as an error.

use ferrokern_simt::Address;

/// The argument that held a bad index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
#[allow(missing_docs)]
pub enum Culprit {
    // Zero means that nothing was reported.
    QueryStarts = 1,
    KeyStarts,
    KeyLengths,
    PageTable,
    TokenIds,
    PoolStarts,
    Slots,
    Temperatures,
    TopK,
    TopP,
    MinP,
}

/// A [`Culprit`] and its value. They are stored at once, so that of several reports one survives whole.
pub type Report = [u32; 2];

/// Where a stream keeps its [`Report`].
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Faults(pub Address);

impl Faults {
    pub(crate) fn report(self, culprit: Culprit, value: u32) {
        self.0.of::<Report>().store([culprit as u32, value]);
    }
}
