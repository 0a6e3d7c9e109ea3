//! Cuts rustc's output into one module a kernel, and patches in what Rust cannot spell.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use regex_lite::Regex;

const ENTRY: &str = ".visible .entry ";
const BOUNDS_MARKER: &str = "// entry: ";

/// Each kernel's module, by name. Its text does not depend on the other kernels.
pub fn modules(ptx: &str) -> Result<BTreeMap<String, String>> {
    let mut pieces = ptx.split(ENTRY);
    let is_header = |line: &&str| {
        [".version", ".target", ".address_size", ".extern .shared"].iter().any(|d| line.starts_with(d))
    };
    let header: Vec<&str> =
        pieces.next().unwrap_or_default().lines().map(str::trim).filter(is_header).collect();
    let function_number = Regex::new(r"(\$L__BB|__local_depot)\d+")?;
    let module = |piece: &str| {
        let (name, _) = piece.split_once('(').context("an entry has no parameter list")?;
        let entry = patch_entry(name, piece).with_context(|| format!("kernel {name}"))?;
        // A dependent launch without the wait would race with the previous kernel.
        let is_dependent = header.contains(&".target sm_90a");
        ensure!(
            !is_dependent || entry.contains("griddepcontrol.wait"),
            "kernel {name} never calls `await_inputs`"
        );
        let entry = function_number.replace_all(&entry, "$1");
        Ok((name.to_owned(), format!("{}\n{ENTRY}{entry}", header.join("\n"))))
    };
    pieces.map(module).collect()
}

fn patch_entry(name: &str, piece: &str) -> Result<String> {
    let entry = &piece[..piece.find("\n}\n").context("has no end")? + 3];
    let bounds = entry.lines().find_map(|line| line.trim().strip_prefix(BOUNDS_MARKER));
    let bounds = bounds.context("has no launch bounds; declare it with `kernels!`")?;
    let mut entry = entry.replace(&format!("{name}_param_0"), "params");
    entry = entry.replacen(")\n{", &format!(")\n{bounds}\n{{"), 1);
    if entry.contains("cvta.param") {
        // It holds tensor maps.
        entry = entry.replacen(".param .align 16", ".param .align 64", 1);
    }
    let mut text = String::new();
    for line in entry.lines() {
        let code = line.split("//").next().unwrap_or_default().trim();
        ensure!(
            !code.starts_with("call"),
            "makes a call, which serialises wgmma and needs a stack; mark the function `#[inline(always)]`"
        );
        if !code.is_empty() && !code.starts_with("/*") {
            text += &code.replace(" \t", " ");
            text.push('\n');
        }
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ptx(body: &str) -> String {
        let entry = |name: &str, number: u32| {
            format!(
                ".visible .entry {name}(\n.param .align 16 .b8 {name}_param_0[128]\n)\n{{\n\
                 // entry: .maxntid 32\n$L__BB{number}_1: // loop\n{body}\n}}\n.func unrelated()\n"
            )
        };
        format!("// made by LLVM\n.version 8.0\n.target sm_90a\n{}{}", entry("first", 0), entry("second", 17))
    }

    #[test]
    fn each_kernel_gets_a_patched_module_of_its_own() {
        let modules = modules(&ptx("griddepcontrol.wait;\ncvta.param.u64 %rd1, params;")).unwrap();
        let expected = ".version 8.0\n.target sm_90a\n.visible .entry second(\n.param .align 64 .b8 params[128]\n)\n\
                        .maxntid 32\n{\n$L__BB_1:\ngriddepcontrol.wait;\ncvta.param.u64 %rd1, params;\n}\n";
        assert_eq!(modules["second"], expected);
        assert_eq!(modules["first"], expected.replace("second", "first"));
    }

    #[test]
    fn a_hopper_kernel_must_wait_for_its_inputs() {
        assert!(modules(&ptx("ret;")).unwrap_err().to_string().contains("first never calls `await_inputs`"));
    }

    #[test]
    fn a_call_is_refused() {
        let error = modules(&ptx("\tcall.uni helper, ();")).unwrap_err();
        assert!(format!("{error:#}").contains("kernel first: makes a call"), "{error:#}");
    }
}
