//! Each thread's recent choices of a tiling. Costing every candidate takes longer than a launch.

use std::cell::Cell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::shape::Shape;
use super::tiles::Tiling;

type Entry = Cell<Option<(Shape, Tiling)>>;

thread_local! {
    /// A four-way set-associative cache, so that a launch never allocates.
    static SETS: [[Entry; 4]; 32] = const { [const { [const { Cell::new(None) }; 4] }; 32] };
}

pub fn get_or_insert_with(shape: &Shape, choose: impl FnOnce() -> Tiling) -> Tiling {
    SETS.with(|sets| {
        let set = &sets[BuildHasherDefault::<DefaultHasher>::new().hash_one(shape) as usize % sets.len()];
        if let Some((_, tiling)) = set.iter().filter_map(Cell::get).find(|(known, _)| known == shape) {
            return tiling;
        }
        let tiling = choose();
        // The new entry goes first. The others move down, and a full set drops its oldest.
        let _ = set.iter().try_fold((*shape, tiling), |entry, slot| slot.replace(Some(entry)));
        tiling
    })
}
