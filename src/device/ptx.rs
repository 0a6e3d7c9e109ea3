//! The embedded PTX.
//!
//! A kernel's modules, one for each element type and target, differ little. So they are compressed together, as a
//! family, whose name is the kernel's without its type.

use std::io::read_to_string;

use lzma_rust2::XzReader;

use crate::Arch;

/// Each family's name, and its modules as xz.
static FAMILIES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/families.rs"));

/// The module of the kernel `name`. A test holds ptx/ against the kernel table, so it is there and whole.
pub(crate) fn module(build: Arch, name: &str) -> String {
    const START: &str = ".version ";
    let (family, _) = name.rsplit_once('_').expect("a kernel's name ends in its type");
    let (_, packed) = FAMILIES.iter().find(|(known, _)| *known == family).expect("ptx/ is stale");
    let text = read_to_string(XzReader::new(*packed, false)).expect("ptx/ holds xz files");
    let (target, entry) = (format!(".target {build}\n"), format!(".entry {name}("));
    let module = text.split(START).find(|module| module.contains(&target) && module.contains(&entry));
    format!("{START}{}", module.expect("ptx/ is stale"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_has_its_ptx() {
        for variant in ferrokern_kernels::variants() {
            for build in [Arch::Sm80, Arch::Sm90].into_iter().filter_map(|arch| arch.build_of(variant)) {
                let text = module(build, variant.name);
                assert_eq!(text.matches(".entry ").count(), 1, "{}", variant.name);
                // A dependent launch without the wait would race with the previous kernel.
                assert_eq!(text.contains("griddepcontrol.wait"), build == Arch::Sm90, "{}", variant.name);
            }
        }
    }
}
