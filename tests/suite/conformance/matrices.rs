//! `ldmatrix`, `stmatrix`, `mma` and `wgmma`. The operands are small whole numbers times a power of two, so
//! every sum is exact in any order.

use bytemuck::{cast_slice, cast_slice_mut, pod_collect_to_vec};
use ferrokern::conformance::{self, Words};
use ferrokern::{bf16, f16};
use ferrokern_kernels::conformance::matrices::named_row;
use ferrokern_kernels::conformance::products::{COLUMNS, DEPTH, FORMS, Params, ROWS};
use ferrokern_kernels::conformance::{LOAD_MATRICES, MMA, STORE_MATRICES, WGMMA};
use ferrokern_simt::Scalar;

use super::{Format, canonical, random_words, require_none, require_words, run, swizzled};
use crate::support::{Outcome, Place, Rig, Suite};

pub fn register(suite: &mut Suite) {
    suite.add("ldmatrix", ldmatrix);
    suite.add_where("stmatrix", Place::hopper, stmatrix);
    for_floats!(suite, mma; f16 bf16);
    for_floats!(suite, wgmma, Place::hopper; f16 bf16);
}

/// For each 16-bit element of `lane`'s four words, its index in shared memory.
fn held_elements(lane: usize, transposed: bool) -> [usize; 8] {
    std::array::from_fn(|element| {
        let (matrix, row, column) = (element / 2, lane / 4, 2 * (lane % 4) + element % 2);
        let (row, column) = if transposed { (column, row) } else { (row, column) };
        8 * named_row((8 * matrix + row) as u32) as usize + column
    })
}

fn ldmatrix(rig: &Rig) -> Outcome {
    let image = random_words(rig, 128);
    let elements = (0..32).flat_map(|lane| [false, true].map(|transposed| held_elements(lane, transposed)));
    let expected: Vec<u16> = elements.flatten().map(|index| cast_slice(&image)[index]).collect();
    require_words(
        "lanes",
        &run::<u16>(rig, &LOAD_MATRICES, 1, &image, 256)?,
        &pod_collect_to_vec(&expected),
        8,
    )
}

fn stmatrix(rig: &Rig) -> Outcome {
    let (words, mut image) = (random_words(rig, 128), vec![0u32; 128]);
    for (index, &element) in (0..32).flat_map(|lane| held_elements(lane, false)).zip(cast_slice(&words)) {
        cast_slice_mut::<_, u16>(&mut image)[index] = element;
    }
    require_words("packets", &run::<u16>(rig, &STORE_MATRICES, 1, &words, 128)?, &image, 4)
}

type Matrix = Vec<Vec<f32>>;

/// The terms of `a · bᵀ + c`.
struct Product {
    name: &'static str,
    a: Matrix,
    b: Matrix,
    c: Matrix,
}

impl Product {
    fn cases(rig: &Rig, format: Format, [m, n, k]: [usize; 3]) -> [Self; 3] {
        let matrix = |rows: usize, columns: usize, scale: f32| -> Matrix {
            let element = || f32::from(rig.random.borrow_mut().i8(-15..=15)) * scale;
            (0..rows).map(|_| (0..columns).map(|_| element()).collect()).collect()
        };
        let scaled = |name, a: f32, b: f32| Self {
            name,
            a: matrix(m, k, a),
            b: matrix(n, k, b),
            c: matrix(m, n, a * b),
        };
        let mut special = scaled("infinities and NaN", 1.0, 1.0);
        (special.a[1][2], special.b[3][9], special.b[0][2]) = (f32::INFINITY, f32::NAN, 0.0);
        (special.c[10][5], special.c[11][6]) = (f32::NEG_INFINITY, f32::NAN);
        [scaled("ordinary", 0.25, 8.0), scaled("subnormal a", format.widen(1), 2048.0), special]
    }

    fn sum(&self, (row, column): (usize, usize), accumulate: bool) -> f32 {
        let terms = self.a[row].iter().zip(&self.b[column]).map(|(&a, &b)| f64::from(a) * f64::from(b));
        (terms.sum::<f64>() + if accumulate { f64::from(self.c[row][column]) } else { 0.0 }) as f32
    }

    /// Describes a sum that is wrong. The manual leaves the sign of a zero open.
    fn judge(&self, place: (usize, usize), accumulate: bool, got: u32) -> Option<String> {
        let (got, expected) = (f32::from_bits(got), self.sum(place, accumulate));
        (canonical(got + 0.0) != canonical(expected + 0.0))
            .then(|| format!("{}, at {place:?}: {got:e}, not {expected:e}", self.name))
    }
}

/// The manual's `groupID` and `threadID_in_group`.
fn group(thread: usize) -> (usize, usize) {
    (thread % 32 / 4, thread % 4)
}

/// The row and column of a thread's sum `index`. Each warp has 16 rows.
fn sum_place(thread: usize, index: usize) -> (usize, usize) {
    let (group, member) = group(thread);
    (thread / 32 * 16 + group + if index % 4 < 2 { 0 } else { 8 }, index / 4 * 8 + 2 * member + index % 2)
}

/// A thread's eight elements of the 16 columns of `a` from `first`.
fn left_fragment(a: &Matrix, thread: usize, first: usize) -> [f32; 8] {
    let (group, member) = group(thread);
    std::array::from_fn(|index| {
        let row = group + if matches!(index, 0 | 1 | 4 | 5) { 0 } else { 8 };
        a[thread / 32 * 16 + row][first + 2 * member + index % 2 + if index < 4 { 0 } else { 8 }]
    })
}

fn narrow(format: Format, values: impl IntoIterator<Item = f32>) -> Vec<u32> {
    pod_collect_to_vec(&values.into_iter().map(|value| format.round(value)).collect::<Vec<u16>>())
}

fn mma<T: Scalar>(rig: &Rig) -> Outcome {
    let format = Format::of::<T>();
    for product in Product::cases(rig, format, [16, 8, 16]) {
        let mut input = Vec::new();
        for lane in 0..32 {
            let (group, member) = group(lane);
            input.extend(narrow(format, left_fragment(&product.a, lane, 0)));
            input.extend(narrow(format, [0, 1, 8, 9].map(|depth| product.b[group][2 * member + depth])));
            input.extend((0..4).map(|index| sum_place(lane, index)).map(|(i, j)| product.c[i][j].to_bits()));
        }
        let sums = run::<T>(rig, &MMA, 1, &input, 4 * 32)?.into_iter().enumerate();
        let faults =
            sums.filter_map(|(index, got)| product.judge(sum_place(index / 4, index % 4), true, got));
        require_none("sums", faults.collect())?;
    }
    Ok(())
}

/// `matrix` in shared memory, then its transpose. Each is slabs of 64 columns under the 128-byte swizzle.
fn both_layouts(format: Format, matrix: &Matrix) -> Vec<u32> {
    let (rows, columns) = (matrix.len(), matrix[0].len());
    let place =
        |row: usize, column: usize, rows: usize| column / 64 * rows * 64 + swizzled(row, column % 64 * 2) / 2;
    let mut image = vec![0.0; 2 * rows * columns];
    for (row, values) in matrix.iter().enumerate() {
        for (column, &value) in values.iter().enumerate() {
            image[place(row, column, rows)] = value;
            image[rows * columns + place(column, row, columns)] = value;
        }
    }
    narrow(format, image)
}

fn wgmma<T: Scalar>(rig: &Rig) -> Outcome {
    const SUMS: usize = COLUMNS / 2;
    let (format, stream) = (Format::of::<T>(), &rig.stream);
    let places = || (0..128 * SUMS).map(|index| sum_place(index / SUMS, index % SUMS));
    for product in Product::cases(rig, format, [ROWS, COLUMNS, DEPTH]) {
        let image =
            Words::upload(stream, &[&product.a, &product.b].map(|m| both_layouts(format, m)).concat())?;
        let steps = (0..128).flat_map(|thread| (0..DEPTH).step_by(16).map(move |first| (thread, first)));
        let fragments = steps.flat_map(|(thread, first)| left_fragment(&product.a, thread, first));
        let fragments = Words::upload(stream, &narrow(format, fragments))?;
        let initial: Vec<u32> = places().map(|(row, column)| product.c[row][column].to_bits()).collect();
        for accumulate in [false, true] {
            let sums = Words::upload(stream, &initial.repeat(FORMS.len()))?;
            let params = Params {
                image: image.address(),
                fragments: fragments.address(),
                sums: sums.address(),
                accumulate,
            };
            // SAFETY: the three buffers have the sizes that `Params` documents.
            unsafe { conformance::launch::<T, _>(stream, &WGMMA, 1, &params, &[&image, &fragments], &sums) }?;
            for ((form, columns), got) in FORMS.into_iter().zip(sums.download(stream)?.chunks(initial.len()))
            {
                let computed = places().zip(got).filter(|((_, column), _)| *column < columns);
                let faults = computed.filter_map(|(place, &got)| product.judge(place, accumulate, got));
                require_none(
                    &format!("{form}, {columns} columns, accumulate: {accumulate}"),
                    faults.collect(),
                )?;
            }
        }
    }
    Ok(())
}
