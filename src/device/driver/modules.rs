//! The kernels that the driver has loaded, each as a module of its own.

use std::collections::HashMap;
use std::ffi::CString;
use std::ptr;
use std::sync::{PoisonError, RwLock};

use ferrokern_simt::Variant;

use super::library::{Library, call};
use super::sys::FunctionAttribute;
use crate::device::{self, Handle};
use crate::{Arch, Result};

struct Loaded {
    library: &'static Library,
    module: Handle,
    function: Handle,
}

/// The kernels loaded so far, by the address of their variant. Loading and unloading need the context current.
#[derive(Default)]
pub(super) struct Modules(RwLock<HashMap<usize, Loaded>>);

impl Modules {
    pub fn get(&self, variant: &'static Variant) -> Option<Handle> {
        let loaded = self.0.read().unwrap_or_else(PoisonError::into_inner);
        loaded.get(&ptr::from_ref(variant).addr()).map(|loaded| loaded.function)
    }

    pub unsafe fn function(
        &self,
        library: &'static Library,
        build: Arch,
        variant: &'static Variant,
    ) -> Result<Handle> {
        if let Some(function) = self.get(variant) {
            return Ok(function);
        }
        // Compiling takes up to seconds, during which other threads go on launching.
        // SAFETY: the context is current.
        let loaded = unsafe { Loaded::new(library, build, variant) }?;
        let key = ptr::from_ref(variant).addr();
        Ok(self.0.write().unwrap_or_else(PoisonError::into_inner).entry(key).or_insert(loaded).function)
    }

    /// No kernel may be running.
    pub unsafe fn unload(&self) {
        self.0.write().unwrap_or_else(PoisonError::into_inner).clear();
    }
}

impl Loaded {
    unsafe fn new(library: &'static Library, build: Arch, variant: &Variant) -> Result<Self> {
        let text = CString::new(device::ptx::module(build, variant)?).expect("PTX is text");
        let name = CString::new(variant.name).expect("a name is an identifier");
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
