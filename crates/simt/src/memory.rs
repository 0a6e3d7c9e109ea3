//! Typed pointers into global and shared memory. A value is 1, 2, 4, 8 or 16 bytes, aligned to its size.

use core::marker::PhantomData;

/// Loads a `$value` from a state space with the one instruction of its size.
#[cfg(target_arch = "nvptx64")]
macro_rules! load {
    ($space:literal, $class:ident, $address:expr, $value:ty) => {{
        let mut w = [0u32; 4];
        match size_of::<$value>() {
            1 => asm!(concat!("ld", $space, ".u8 {}, [{}];"), out(reg32) w[0], in($class) $address),
            2 => asm!(concat!("ld", $space, ".u16 {}, [{}];"), out(reg32) w[0], in($class) $address),
            4 => asm!(concat!("ld", $space, ".b32 {}, [{}];"), out(reg32) w[0], in($class) $address),
            8 => asm!(
                concat!("ld", $space, ".v2.b32 {{{}, {}}}, [{}];"),
                out(reg32) w[0], out(reg32) w[1], in($class) $address,
            ),
            _ => asm!(
                concat!("ld", $space, ".v4.b32 {{{}, {}, {}, {}}}, [{}];"),
                out(reg32) w[0], out(reg32) w[1], out(reg32) w[2], out(reg32) w[3], in($class) $address,
            ),
        }
        core::mem::transmute_copy(&w)
    }};
}

/// Stores `$value` to a state space with the one instruction of its size.
#[cfg(target_arch = "nvptx64")]
macro_rules! store {
    ($space:literal, $class:ident, $address:expr, $value:expr) => {{
        let (size, mut w) = (size_of_val(&$value), [0u32; 4]);
        core::ptr::write_unaligned(w.as_mut_ptr().cast(), $value);
        match size {
            1 => asm!(concat!("st", $space, ".u8 [{}], {};"), in($class) $address, in(reg32) w[0]),
            2 => asm!(concat!("st", $space, ".u16 [{}], {};"), in($class) $address, in(reg32) w[0]),
            4 => asm!(concat!("st", $space, ".b32 [{}], {};"), in($class) $address, in(reg32) w[0]),
            8 => asm!(
                concat!("st", $space, ".v2.b32 [{}], {{{}, {}}};"),
                in($class) $address, in(reg32) w[0], in(reg32) w[1],
            ),
            _ => asm!(
                concat!("st", $space, ".v4.b32 [{}], {{{}, {}, {}, {}}};"),
                in($class) $address, in(reg32) w[0], in(reg32) w[1], in(reg32) w[2], in(reg32) w[3],
            ),
        }
    }};
}

const fn assert_one_access<T>() {
    assert!(size_of::<T>().is_power_of_two() && size_of::<T>() <= 16, "no instruction moves this size");
}

/// A place in global memory, as a kernel's parameters carry it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Address(pub u64);

impl Address {
    /// Stands for an operand that was left out.
    pub const NULL: Self = Self(0);

    /// Whether the operand was given.
    pub fn is_some(self) -> bool {
        self != Self::NULL
    }

    /// The place, holding `T`s.
    pub fn of<T>(self) -> Global<T> {
        Global { address: self.0, pointee: PhantomData }
    }
}

/// A pointer into global memory.
pub struct Global<T> {
    address: u64,
    pointee: PhantomData<T>,
}

impl<T> Global<T> {
    /// The address, in bytes.
    pub fn address(self) -> u64 {
        self.address
    }

    /// The pointer `count` values further on.
    pub fn at(self, count: usize) -> Self {
        Address(self.address.wrapping_add((count as u64).wrapping_mul(size_of::<T>() as u64))).of()
    }

    /// The same place, holding `U`s.
    pub fn cast<U>(self) -> Global<U> {
        Address(self.address).of()
    }

    /// The last multiple of 16 bytes that is not past this place.
    pub fn aligned_down(self) -> Self {
        Address(self.address & !15).of()
    }

    /// Asks for the value's line to be brought into L2. It reads nothing.
    pub fn prefetch(self) {
        backend!(asm!("prefetch.global.L2 [{}];", in(reg64) self.address), ())
    }

    /// Hopper: asks for so many `bytes` to be brought into L2. They and the address are multiples of 16.
    pub fn prefetch_bulk(self, bytes: u32) {
        backend!(
            asm!("cp.async.bulk.prefetch.L2.global [{}], {};", in(reg64) self.address, in(reg32) bytes),
            sim::global::prefetch_bulk(self.address, bytes),
        )
    }
}

impl<T: Copy> Global<T> {
    /// Reads the value. It never uses `ld.global.nc`, since those loads may be moved ahead of `await_inputs`.
    pub fn load(self) -> T {
        const { assert_one_access::<T>() };
        backend!(load!(".global", reg64, self.address, T), sim::global::load(self.address))
    }

    /// [`load`](Self::load), which on a miss has L2 fetch the 256 bytes around it.
    pub fn load_among_neighbours(self) -> T {
        const { assert_one_access::<T>() };
        backend!(load!(".global.L2::256B", reg64, self.address, T), sim::global::load(self.address))
    }

    /// [`load`](Self::load) for what is read only once, so that the caches drop it first.
    pub fn load_streamed(self) -> T {
        const { assert_one_access::<T>() };
        backend!(load!(".global.cs", reg64, self.address, T), sim::global::load(self.address))
    }

    /// Writes the value.
    pub fn store(self, value: T) {
        const { assert_one_access::<T>() };
        backend!(store!(".global", reg64, self.address, value), sim::global::store(self.address, value))
    }
}

impl Global<u32> {
    /// Adds `value` atomically among the GPU's threads, and returns what was there. It orders no other access.
    pub fn fetch_add(self, value: u32) -> u32 {
        backend!(
            {
                let before;
                asm!("atom.global.add.u32 {}, [{}], {};", out(reg32) before, in(reg64) self.address, in(reg32) value);
                before
            },
            {
                // The simulator switches threads only where they wait.
                let before = self.load();
                self.store(before.wrapping_add(value));
                before
            },
        )
    }
}

impl Global<u64> {
    /// Writes the value atomically, for a host that may be reading it meanwhile.
    pub fn store_for_host(self, value: u64) {
        backend!(
            asm!("st.relaxed.sys.global.u64 [{}], {};", in(reg64) self.address, in(reg64) value),
            sim::global::store_atomically(self.address, value),
        )
    }
}

/// A pointer into this block's shared memory.
pub struct Shared<T> {
    address: u32,
    pointee: PhantomData<T>,
}

impl<T> Shared<T> {
    /// The start of the block's shared memory, which is aligned to 1024 bytes.
    pub fn base() -> Self {
        Self::from_address(backend!(pure!(reg32, "mov.u32 {}, block_shared;"), 0))
    }

    fn from_address(address: u32) -> Self {
        Self { address, pointee: PhantomData }
    }

    /// The address, in bytes.
    pub fn address(self) -> u32 {
        self.address
    }

    /// The pointer `count` values further on.
    pub fn at(self, count: u32) -> Self {
        self.bytes_on(count * size_of::<T>() as u32)
    }

    /// The place `bytes` further on, holding `U`s.
    pub fn bytes_on<U>(self, bytes: u32) -> Shared<U> {
        Shared::from_address(self.address.wrapping_add(bytes))
    }

    /// The last multiple of 16 bytes that is not past this place.
    pub fn aligned_down(self) -> Self {
        Self::from_address(self.address & !15)
    }

    /// The same place, holding `U`s.
    pub fn cast<U>(self) -> Shared<U> {
        self.bytes_on(0)
    }

    /// The typed half of [`field!`](crate::field).
    #[doc(hidden)]
    pub fn project<U>(self, offset: usize, _field: fn(&T) -> &U) -> Shared<U> {
        self.bytes_on(offset as u32)
    }
}

impl<T, const N: usize> Shared<[T; N]> {
    /// The array's element `index`.
    pub fn get(self, index: u32) -> Shared<T> {
        self.cast::<T>().at(index)
    }
}

impl<T: Copy> Shared<T> {
    /// Reads the value.
    pub fn load(self) -> T {
        const { assert_one_access::<T>() };
        backend!(load!(".shared", reg32, self.address, T), sim::shared::load(self.address))
    }

    /// Writes the value.
    pub fn store(self, value: T) {
        const { assert_one_access::<T>() };
        backend!(store!(".shared", reg32, self.address, value), sim::shared::store(self.address, value))
    }
}

impl Shared<u32> {
    /// Adds `value` atomically among the block's threads, and returns what was there. It orders no other access.
    pub fn fetch_add(self, value: u32) -> u32 {
        backend!(
            {
                let before;
                asm!("atom.shared.add.u32 {}, [{}], {};", out(reg32) before, in(reg32) self.address, in(reg32) value);
                before
            },
            self.swap(self.load().wrapping_add(value)),
        )
    }

    /// Writes `value` atomically among the block's threads, and returns what was there. It orders no other access.
    pub fn swap(self, value: u32) -> u32 {
        backend!(
            {
                let before;
                asm!("atom.shared.exch.b32 {}, [{}], {};", out(reg32) before, in(reg32) self.address, in(reg32) value);
                before
            },
            {
                let before = self.load();
                self.store(value);
                before
            },
        )
    }

    /// [`swap`](Self::swap), which writes only if it finds `expected`.
    pub fn compare_and_swap(self, expected: u32, value: u32) -> u32 {
        backend!(
            {
                let before;
                asm!(
                    "atom.shared.cas.b32 {}, [{}], {}, {};",
                    out(reg32) before, in(reg32) self.address, in(reg32) expected, in(reg32) value,
                );
                before
            },
            match self.load() {
                before if before == expected => self.swap(value),
                before => before,
            },
        )
    }
}

/// A field of a struct in shared memory: `field!(pointer => Struct, name)`.
#[macro_export]
macro_rules! field {
    ($pointer:expr => $parent:ty, $name:ident) => {
        $crate::Shared::<$parent>::project($pointer, core::mem::offset_of!($parent, $name), |all| &all.$name)
    };
}

// Derives would demand `T: Copy` of the pointee.
macro_rules! copy_pointers {
    ($($pointer:ident),+) => {$(
        impl<T> Clone for $pointer<T> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<T> Copy for $pointer<T> {}
    )+};
}
copy_pointers!(Global, Shared);
