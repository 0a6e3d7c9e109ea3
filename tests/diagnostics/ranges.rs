use std::env;
use std::path::Path;
use std::process::Command;

use ferrokern::{Arch, Device, Op, Result, Softmax, Transpose};

const NAME: &str = "ranges::a_profiler_sees_a_range_for_each_launch";
const CHILD: &str = "FERROKERN_TEST_PROFILED";

fn profiled_work() -> Result<()> {
    let stream = Device::simulated(Arch::Sm80).stream()?;
    let (x, mut y) = (stream.zeros::<f32, 2>([2, 8])?, stream.zeros([2, 8])?);
    Softmax::new(&x).plan(&y)?;
    Softmax::new(&x).launch(&stream, &mut y)?;
    // A refused call closes its range too.
    assert!(Transpose::new(&x).launch(&stream, &mut y).is_err());

    // An empty call runs no kernel, for which the simulator would allocate.
    let (op, mut empty) = (Softmax::in_place(), stream.zeros::<f32, 2>([0, 8])?);
    assert_eq!(allocation_counter::measure(|| op.launch(&stream, &mut empty).unwrap()).count_total, 0);
    Ok(())
}

/// Runs itself again, with a profiler injected in the way that Nsight does it.
#[test]
fn a_profiler_sees_a_range_for_each_launch() {
    if env::var_os(CHILD).is_some() {
        return profiled_work().unwrap();
    }
    let profiler = Path::new(env!("CARGO_TARGET_TMPDIR")).join("libprofiler.so");
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc.args(["--edition=2024", "--crate-type=cdylib", "tests/diagnostics/profiler.rs", "-o"]);
    assert!(rustc.arg(&profiler).status().unwrap().success());

    let mut child = Command::new(env::current_exe().unwrap());
    let output = child
        .args(["--exact", NAME])
        .env(CHILD, "1")
        .env("NVTX_INJECTION64_PATH", profiler)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let ranges = ["Softmax", "Transpose", "Softmax"].map(|op| format!("push {op}\npop\n"));
    assert_eq!(String::from_utf8_lossy(&output.stderr), ranges.concat());
}
