//! The embedded PTX, loaded one kernel at a time.

use std::collections::HashMap;
use std::ffi::CString;
use std::io::Read;
use std::ptr;
use std::sync::{PoisonError, RwLock};

use ferrokern_simt::Variant;

use super::library::{Library, call};
use super::sys::FunctionAttribute;
use crate::device::Handle;
use crate::{Arch, Result};

/// Each kernel's target, name and gzipped PTX.
static MODULES: &[(Arch, &str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/modules.rs"));

/// A test holds ptx/ against the kernel table, so the module is there and whole.
fn ptx(build: Arch, name: &str) -> CString {
    let (.., packed) =
        MODULES.iter().find(|module| (module.0, module.1) == (build, name)).expect("ptx/ is stale");
    let mut text = Vec::new();
    flate2::read::GzDecoder::new(*packed).read_to_end(&mut text).expect("ptx/ holds gzip files");
    CString::new(text).expect("PTX is text")
}

struct Loaded {
    library: &'static Library,
    module: Handle,
    function: Handle,
}

/// The kernels loaded so far, by the address of their variant. Every method needs the context current.
#[derive(Default)]
pub(super) struct Modules(RwLock<HashMap<usize, Loaded>>);

impl Modules {
    pub unsafe fn function(
        &self,
        library: &'static Library,
        build: Arch,
        variant: &'static Variant,
    ) -> Result<Handle> {
        let key = ptr::from_ref(variant).addr();
        if let Some(loaded) = self.0.read().unwrap_or_else(PoisonError::into_inner).get(&key) {
            return Ok(loaded.function);
        }
        // Compiling takes up to seconds, during which other threads go on launching.
        // SAFETY: the context is current.
        let loaded = unsafe { Loaded::new(library, build, variant) }?;
        Ok(self.0.write().unwrap_or_else(PoisonError::into_inner).entry(key).or_insert(loaded).function)
    }

    /// No kernel may be running.
    pub unsafe fn unload(&self) {
        self.0.write().unwrap_or_else(PoisonError::into_inner).clear();
    }
}

impl Loaded {
    unsafe fn new(library: &'static Library, build: Arch, variant: &Variant) -> Result<Self> {
        let (text, name) =
            (ptx(build, variant.name), CString::new(variant.name).expect("a name is an identifier"));
        let mut module = Handle::NULL;
        // SAFETY: the context is current, and both strings end in a zero.
        unsafe {
            call!(library, cuModuleLoadData(&mut module, text.as_ptr()))?;
            let mut loaded = Self { library, module, function: Handle::NULL };
            call!(library, cuModuleGetFunction(&mut loaded.function, module, name.as_ptr()))?;
            let shared = FunctionAttribute::MaxDynamicSharedSizeBytes;
            call!(library, cuFuncSetAttribute(loaded.function, shared, variant.shared_bytes as i32))?;
            Ok(loaded)
        }
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        // SAFETY: `Modules` drops one only when none of its kernels is running, and before the context goes.
        let _ = unsafe { call!(self.library, cuModuleUnload(self.module)) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kernel_has_its_ptx() {
        for variant in ferrokern_kernels::variants() {
            for build in [Arch::Sm80, Arch::Sm90].into_iter().filter_map(|arch| arch.build_of(variant)) {
                let text = ptx(build, variant.name).into_string().unwrap();
                assert!(text.contains(&format!(".target {build}\n")), "{}", variant.name);
                assert!(text.contains(&format!(".entry {}(", variant.name)), "{}", variant.name);
                // A dependent launch without the wait would race with the previous kernel.
                assert_eq!(text.contains("griddepcontrol.wait"), build == Arch::Sm90, "{}", variant.name);
            }
        }
    }
}
