//! The file that `include_ptx!` reads: the families in ptx/, and a hash of each source file that they were built from.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use ferrokern_simt::Ptx;

use crate::{Package, TARGETS, compile, store};

impl Package {
    pub(crate) fn index(&self) -> PathBuf {
        self.ptx.join("index.rs")
    }

    /// Writes ptx/index.rs for the last [`rebuild`](Self::rebuild), or with `check` requires that it would not change.
    pub fn write_index(&self, check: bool) -> Result<()> {
        let mut text = String::from("// Written by `cargo ferrokern-ptx`, for `include_ptx!`.\n(\n    &[\n");
        for family in store::families(&store::read(&self.ptx)?).keys() {
            writeln!(text, "        ({family:?}, include_bytes!(\"{family}{}\")),", store::SUFFIX)?;
        }
        text += "    ],\n    &[\n";
        for source in self.sources()? {
            let hash = Ptx::hash(&fs::read(self.root.join(&source))?);
            let saved = fs::metadata(self.root.join(&source))?.modified()?;
            ensure!(saved <= self.opened, "{} was saved during the build; run it again", source.display());
            let parts: Vec<_> = source.iter().map(|part| part.to_string_lossy()).collect();
            let (name, from_here) = (parts.join("/"), format!("../{}", parts.join("/")));
            writeln!(text, "        ({name:?}, include_bytes!({from_here:?}), {hash:#018x}),")?;
        }
        let emitted = fs::read_to_string(compile::emitted(self, &TARGETS[0]))?;
        let built_on = emitted.lines().find_map(|line| line.trim().strip_prefix("// built on: "));
        writeln!(text, "    ],\n    {:?},\n)", built_on.map(str::parse::<u64>).transpose()?)?;

        let path = self.index();
        if fs::read_to_string(&path).is_ok_and(|old| old.lines().eq(text.lines())) {
            return Ok(());
        }
        ensure!(!check, "{} is stale; run the command without --check", path.display());
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))
    }

    /// The package's own files that the compiler read, relative to its root.
    fn sources(&self) -> Result<BTreeSet<PathBuf>> {
        let mut sources = BTreeSet::new();
        for target in &TARGETS {
            let path = compile::dep_info(self, target);
            let rule =
                fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
            // A build script may watch a whole folder, which has no bytes to hash.
            let files = prerequisites(&rule)
                .into_iter()
                .filter(|file| !file.starts_with(&self.build) && !file.is_dir());
            sources.extend(files.filter_map(|file| Some(file.strip_prefix(&self.root).ok()?.to_owned())));
        }
        ensure!(!sources.is_empty(), "cargo names no source file in {}", self.root.display());
        Ok(sources)
    }
}

/// The files after the colon of a Makefile's rule, in which a backslash escapes a space.
fn prerequisites(rule: &str) -> Vec<PathBuf> {
    let files = rule.split_once(": ").unwrap_or_default().1.replace("\\ ", "\0");
    files.split_whitespace().map(|file| file.replace('\0', " ").into()).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_path_may_have_spaces() {
        let files = super::prerequisites("/my\\ work/libk.a: /my\\ work/src/lib.rs C:\\k\\row.rs\n");
        assert_eq!(files, ["/my work/src/lib.rs", "C:\\k\\row.rs"].map(std::path::PathBuf::from));
    }
}
