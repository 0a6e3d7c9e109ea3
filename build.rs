//! Embeds ptx/ as a table of compressed modules. It needs no GPU tool.

use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=ptx");
    let with_probes = env::var_os("CARGO_FEATURE_CONFORMANCE").is_some();
    let mut table = String::from("&[\n");
    for (target, arch) in [("sm_80", "Sm80"), ("sm_90a", "Sm90")] {
        let folder = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("ptx").join(target);
        let mut paths =
            fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
        paths.sort();
        for path in paths {
            let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".ptx.gz"));
            if let Some(name) = name.filter(|name| with_probes || !name.starts_with("probe_")) {
                writeln!(table, "    (Arch::{arch}, {name:?}, include_bytes!({path:?})),")?;
            }
        }
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("modules.rs"), table + "]\n")?)
}
