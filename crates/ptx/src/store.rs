//! The files of ptx/: one for each family, which is a kernel in all its element types and targets.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufReader, Write, read_to_string};
use std::path::Path;

use anyhow::{Context, Result};
use lzma_rust2::{XzOptions, XzReader, XzWriter};

pub const SUFFIX: &str = ".ptx.xz";
const MODULE_START: &str = ".version ";

/// The text of each module, by its target and its kernel's name.
pub type Modules = BTreeMap<(String, String), String>;

pub fn read(folder: &Path) -> Result<Modules> {
    let mut modules = Modules::new();
    for entry in fs::read_dir(folder).into_iter().flatten() {
        let path = entry?.path();
        if path.to_string_lossy().ends_with(SUFFIX) {
            let text = read_to_string(XzReader::new(BufReader::new(File::open(&path)?), false))?;
            modules.extend(parse(&text).with_context(|| format!("{} holds no PTX modules", path.display()))?);
        }
    }
    Ok(modules)
}

fn parse(family: &str) -> Option<Modules> {
    let module = |text: &str| {
        let between = |start, end| Some(text.split_once(start)?.1.split_once(end)?.0.to_owned());
        Some(((between(".target ", '\n')?, between(".entry ", '(')?), format!("{MODULE_START}{text}")))
    };
    family.split(MODULE_START).skip(1).map(module).collect()
}

/// The text of each family's file.
pub fn families(modules: &Modules) -> BTreeMap<&str, String> {
    let mut families = BTreeMap::<_, String>::new();
    for ((_, name), text) in modules {
        let family = name.rsplit_once('_').map_or(name.as_str(), |(family, _)| family);
        families.entry(family).or_default().push_str(text);
    }
    families
}

/// Turns the files that hold `old` into those of `new`, and touches none whose text stays.
pub fn write(folder: &Path, old: &Modules, new: &Modules) -> Result<()> {
    let (old, new, path) = (families(old), families(new), |family| folder.join(format!("{family}{SUFFIX}")));
    fs::create_dir_all(folder)?;
    for (family, text) in new.iter().filter(|(family, text)| old.get(*family) != Some(text)) {
        let mut options = XzOptions::with_preset(6);
        // The reader allocates a dictionary of this size.
        options.lzma_options.dict_size = text.len().next_power_of_two().clamp(1 << 12, 1 << 23) as u32;
        let mut writer = XzWriter::new(Vec::new(), options)?;
        writer.write_all(text.as_bytes())?;
        fs::write(path(family), writer.finish()?)?;
    }
    Ok(old.keys().filter(|family| !new.contains_key(*family)).try_for_each(|it| fs::remove_file(path(it)))?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_family_holds_every_type_and_target_of_one_kernel() {
        let module = |(target, name): (&str, &str)| {
            let text = format!(".version 8.0\n.target {target}\n.visible .entry {name}(\n)\n{{\n}}\n");
            ((target.to_owned(), name.to_owned()), text)
        };
        let ropes = [("sm_80", "rope_f16"), ("sm_80", "rope_f32"), ("sm_90a", "rope_f16")].map(module);
        let all = ropes.iter().cloned().chain([module(("sm_80", "rope_naive_f16"))]).collect();
        let families = families(&all);
        assert_eq!(Vec::from_iter(families.keys()), [&"rope", &"rope_naive"]);
        assert_eq!(parse(&families["rope"]), Some(Modules::from(ropes)));
    }
}
