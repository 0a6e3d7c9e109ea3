//! Tiny random models, written to temporary folders and run on the simulator.

mod checkpoint;
mod classifiers;
mod command;
mod decoders;
mod errors;
mod forward;
mod heap;
#[cfg(feature = "hub")]
mod hub;
mod input;
mod pipeline;
mod reference;
mod tiny;
mod tokens;
