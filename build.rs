//! Embeds ptx/ as a table of compressed files. It needs no GPU tool.

use std::fmt::Write;
use std::path::Path;
use std::{env, fs, io};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=ptx");
    let with_probes = env::var_os("CARGO_FEATURE_CONFORMANCE").is_some();
    let folder = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("ptx");
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    let mut table = String::from("&[\n");
    for path in paths {
        let family = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".ptx.xz"));
        if let Some(family) = family.filter(|family| with_probes || !family.starts_with("probe_")) {
            writeln!(table, "    ({family:?}, include_bytes!({path:?})),")?;
        }
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("families.rs"), table + "]\n")?)
}
