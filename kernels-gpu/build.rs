//! Hashes the source of the matrix products, for `gemm::custom::SOURCE_HASH`.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use ferrokern_simt::Ptx;

/// The sum of each file's hash, which no order of the files changes.
fn hash(path: &Path) -> io::Result<u64> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_fold(0u64, |sum, entry| Ok(sum.wrapping_add(hash(&entry?.path())?)));
    }
    if path.extension().is_none_or(|extension| extension != "rs") {
        return Ok(0);
    }
    Ok(Ptx::hash(&fs::read(path)?))
}

fn main() -> io::Result<()> {
    let mut sum = 0u64;
    for folder in ["src/gemm", "src/parts"] {
        println!("cargo::rerun-if-changed={folder}");
        sum = sum.wrapping_add(hash(Path::new(folder))?);
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    fs::write(out.join("source_hash.rs"), format!("{sum:#018x}"))
}
