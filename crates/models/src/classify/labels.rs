//! The names of a model's classes.

use std::collections::BTreeMap;

use crate::Result;
use crate::files::Settings;

/// The names of ImageNet's 1000 classes, which are WordNet's: see docs/vision.md.
const IMAGENET: &str = include_str!("imagenet.txt");
/// No classifier comes near this, so a setting cannot ask for all memory.
const MOST_CLASSES: usize = 1 << 20;

fn numbered(file: &Settings, name: &str, count: usize) -> Result<Vec<String>> {
    match count {
        1..=MOST_CLASSES => Ok((0..count).map(|class| format!("LABEL_{class}")).collect()),
        _ => Err(file.unsupported(name, count, format!("1 to {MOST_CLASSES}"))),
    }
}

pub fn of_transformers(mut file: Settings) -> Result<Vec<String>> {
    // Such a model's classes have a sigmoid each.
    file.only("problem_type", "single_label_classification")?;
    let Some(names) = file.optional::<BTreeMap<usize, String>>("id2label")? else {
        let count = file.or("num_labels", 2)?;
        return numbered(&file, "num_labels", count);
    };
    if names.is_empty() || !names.keys().copied().eq(0..names.len()) {
        return Err(file.malformed("id2label", "does not count its classes from 0"));
    }
    Ok(names.into_values().collect())
}

pub fn of_timm(file: &mut Settings) -> Result<Vec<String>> {
    let count = file.required("num_classes")?;
    let descriptions: BTreeMap<String, String> = file.optional("label_descriptions")?.unwrap_or_default();
    match file.optional::<Vec<String>>("label_names")? {
        Some(names) if names.len() != count || count == 0 => {
            Err(file.malformed("label_names", format!("does not have {count} names")))
        }
        Some(names) => {
            Ok(names.into_iter().map(|name| descriptions.get(&name).cloned().unwrap_or(name)).collect())
        }
        None if count == IMAGENET.lines().count() => Ok(IMAGENET.lines().map(str::to_owned).collect()),
        None => numbered(file, "num_classes", count),
    }
}
