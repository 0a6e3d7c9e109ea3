//! A stand-in for Nsight: a library that NVTX loads, and that prints the ranges. `ranges.rs` builds it.

use std::ffi::{CStr, c_char};

const CALLBACKS: u32 = 1;
const CORE_MODULE: u32 = 1;
const RANGE_PUSH_A: usize = 9;
const RANGE_POP: usize = 11;

#[repr(C)]
struct Callbacks {
    size: usize,
    module_table: unsafe extern "C" fn(u32, *mut *mut *mut *const (), *mut u32) -> i32,
}

unsafe extern "C" fn push(name: *const c_char) -> i32 {
    // SAFETY: NVTX passes a string that ends in a zero.
    eprintln!("push {}", unsafe { CStr::from_ptr(name) }.to_string_lossy());
    0
}

extern "C" fn pop() -> i32 {
    eprintln!("pop");
    0
}

#[unsafe(export_name = "InitializeInjectionNvtx2")]
unsafe extern "C" fn initialize(export_table: unsafe extern "C" fn(u32) -> *const Callbacks) -> i32 {
    let (mut slots, mut count) = (std::ptr::null_mut(), 0);
    // SAFETY: NVTX hands out a table of pointers to its function pointers, for a tool to overwrite.
    unsafe {
        ((*export_table(CALLBACKS)).module_table)(CORE_MODULE, &mut slots, &mut count);
        assert!(count as usize > RANGE_POP);
        **slots.add(RANGE_PUSH_A) = push as *const ();
        **slots.add(RANGE_POP) = pop as *const ();
    }
    1
}
