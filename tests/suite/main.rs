//! The one test suite. Each test runs on the simulator and on a GPU, for both targets.
//!
//! Without a GPU its tests are ignored, or fail under `FERROKERN_REQUIRE_GPU=1`. Under `cargo bench` it runs the
//! benchmarks that its modules have added instead.

/// Adds a test for each element type, from a function that is generic over it.
macro_rules! for_floats {
    ($suite:expr, $function:ident $(, $only:expr)?) => {
        for_floats!($suite, $function $(, $only)?; f16 bf16 f32)
    };
    ($suite:expr, $function:ident; $($float:ident)+) => {
        for_floats!($suite, $function, crate::support::Place::any; $($float)+)
    };
    ($suite:expr, $function:ident, $only:expr; $($float:ident)+) => {$(
        $suite.add_where(concat!(stringify!($function), "_", stringify!($float)), $only, $function::<$float>);
    )+};
}

/// Adds an op's sample calls for each element type, from a function that is generic over it.
macro_rules! samples {
    ($suite:expr, $function:ident) => {
        samples!($suite, $function; f16 bf16 f32)
    };
    ($suite:expr, $function:ident; $($element:ident)+) => {$(
        $suite.add_samples(concat!(stringify!($function), "_", stringify!($element)), $function::<$element>);
    )+};
}

mod adjust;
mod allocations;
mod attention;
mod bias_activation;
mod cast;
mod collectives;
mod conformance;
mod custom;
mod drafts;
mod edges;
mod embedding;
mod experts;
mod faults;
mod gemm;
mod images;
mod interop;
mod invariance;
mod kernels;
mod launch_overhead;
mod other_gpus;
mod pages;
mod pinned;
mod pool;
mod quantized;
mod rope;
mod rows;
mod sample;
mod streams;
mod stress;
mod support;
mod tensors;
mod top_k;
mod transpose;

use std::process::ExitCode;

use support::Suite;

fn main() -> ExitCode {
    let mut suite = Suite::default();
    suite.module("adjust", adjust::register);
    suite.module("attention", attention::register);
    suite.module("bias_activation", bias_activation::register);
    suite.module("cast", cast::register);
    suite.module("collectives", collectives::register);
    suite.module("conformance", conformance::register);
    suite.module("custom", custom::register);
    suite.module("drafts", drafts::register);
    suite.module("embedding", embedding::register);
    suite.module("experts", experts::register);
    suite.module("faults", faults::register);
    suite.module("gemm", gemm::register);
    suite.module("images", images::register);
    suite.module("interop", interop::register);
    suite.module("invariance", invariance::register);
    suite.module("launch_overhead", launch_overhead::register);
    suite.module("pages", pages::register);
    suite.module("pinned", pinned::register);
    suite.module("pool", pool::register);
    suite.module("quantized", quantized::register);
    suite.module("rope", rope::register);
    suite.module("rows", rows::register);
    suite.module("sample", sample::register);
    suite.module("streams", streams::register);
    suite.module("stress", stress::register);
    suite.module("tensors", tensors::register);
    suite.module("top_k", top_k::register);
    suite.module("transpose", transpose::register);
    // These run the sample calls of the modules above.
    suite.module("allocations", allocations::register);
    suite.module("edges", edges::register);
    suite.module("kernels", kernels::register);
    suite.module("other_gpus", other_gpus::register);
    suite.run()
}
