//! `ldmatrix`, `stmatrix`, `mma` and `wgmma`. The operands are small whole numbers times a power of two, so
//! every sum is exact in any order.

use bytemuck::{cast_slice, cast_slice_mut, pod_collect_to_vec};
use ferrokern::conformance::{self, Words};
use ferrokern::{bf16, f16};
use ferrokern_kernels::conformance::matrices::named_row;
use ferrokern_kernels::conformance::products::{
    COLUMNS, FORMS, K, Params, ROWS, SHIFTED_ROWS, SHIFTS, TF32_FORMS,
};
use ferrokern_kernels::conformance::{LOAD_MATRICES, MMA, STORE_MATRICES, WGMMA, WGMMA_TF32, WIDEN};
use ferrokern_simt::{Scalar, ScalarKind};

use super::{BELOW_TF32, Format, canonical, random_words, require_none, require_words, run, swizzled};
use crate::support::{Outcome, Place, Rig, Suite};

pub fn register(suite: &mut Suite) {
    suite.add("ldmatrix", ldmatrix);
    suite.add_where("stmatrix", Place::hopper, stmatrix);
    for_floats!(suite, mma);
    suite.add("mma_widens_exactly", widen);
    for_floats!(suite, wgmma, Place::hopper);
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
    let (words, mut images) = (random_words(rig, 128), vec![0u32; 256]);
    for (image, transposed) in images.chunks_mut(128).zip([false, true]) {
        for (index, &element) in
            (0..32).flat_map(|lane| held_elements(lane, transposed)).zip(cast_slice(&words))
        {
            cast_slice_mut::<_, u16>(image)[index] = element;
        }
    }
    require_words("vectors", &run::<u16>(rig, &STORE_MATRICES, 1, &words, 256)?, &images, 4)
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
    fn cases<T: Scalar>(rig: &Rig, [m, n, k]: [usize; 3]) -> Vec<Self> {
        let matrix = |rows: usize, columns: usize, most: i16, scale: f32| -> Matrix {
            let element = || f32::from(rig.random.borrow_mut().i16(-most..=most)) * scale;
            (0..rows).map(|_| (0..columns).map(|_| element()).collect()).collect()
        };
        let scaled = |name, a: f32, b: f32| Self {
            name,
            a: matrix(m, k, 15, a),
            b: matrix(n, k, 15, b),
            c: matrix(m, n, 15, a * b),
        };
        let mut special = scaled("infinities and NaN", 1.0, 1.0);
        (special.a[1][2], special.b[3][k / 2 + 1], special.b[0][2]) = (f32::INFINITY, f32::NAN, 0.0);
        (special.c[10][5], special.c[11][6]) = (f32::NEG_INFINITY, f32::NAN);
        let mut cases = vec![scaled("ordinary", 0.25, 8.0), special];
        if T::KIND == ScalarKind::F32 {
            // The manual leaves subnormals open. These use every digit, beyond the range of `f16`.
            let large = 2f32.powi(40);
            cases.push(Self { a: matrix(m, k, 2047, large), ..scaled("11 digits in a", large, 1.0) });
            cases.push(Self { b: matrix(n, k, 2047, large), ..scaled("11 digits in b", 1.0, large) });
        } else {
            cases.push(scaled("subnormal a", Format::of::<T>().widen(1), 2048.0));
        }
        cases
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
pub fn group(thread: usize) -> (usize, usize) {
    (thread % 32 / 4, thread % 4)
}

/// The row and column of a thread's sum `index`. Each warp has 16 rows.
pub fn sum_place(thread: usize, index: usize) -> (usize, usize) {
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

/// The words that hold `values`. TF32 numbers get noise in the bits that a product must ignore.
fn encode<T: Scalar>(rig: &Rig, values: impl IntoIterator<Item = f32>) -> Vec<u32> {
    if T::KIND == ScalarKind::F32 {
        let noise =
            |value: f32| if value.is_finite() { rig.random.borrow_mut().u32(..=BELOW_TF32) } else { 0 };
        return values.into_iter().map(|value| value.to_bits() | noise(value)).collect();
    }
    pod_collect_to_vec(&values.into_iter().map(|value| Format::of::<T>().round(value)).collect::<Vec<u16>>())
}

fn mma<T: Scalar>(rig: &Rig) -> Outcome {
    for product in Product::cases::<T>(rig, [16, 8, 32 / size_of::<T>()]) {
        let (Product { a, b, .. }, mut input) = (&product, Vec::new());
        for lane in 0..32 {
            let (group, member) = group(lane);
            if T::KIND == ScalarKind::F32 {
                let quarters = [(0, 0), (8, 0), (0, 4), (8, 4)];
                input.extend(encode::<T>(rig, quarters.map(|(row, k)| a[group + row][member + k])));
                input.extend(encode::<T>(rig, [0, 4].map(|k| b[group][member + k])));
            } else {
                input.extend(encode::<T>(rig, left_fragment(a, lane, 0)));
                input.extend(encode::<T>(rig, [0, 1, 8, 9].map(|k| b[group][2 * member + k])));
            }
            input.extend((0..4).map(|index| sum_place(lane, index)).map(|(i, j)| product.c[i][j].to_bits()));
        }
        let acc = run::<T>(rig, &MMA, 1, &input, 4 * 32)?.into_iter().enumerate();
        let faults = acc.filter_map(|(index, got)| product.judge(sum_place(index / 4, index % 4), true, got));
        require_none("sums", faults.collect())?;
    }
    Ok(())
}

/// Every finite `f16` goes in, beside neighbours of any size. Only -0 changes, into 0.
fn widen(rig: &Rig) -> Outcome {
    let mut values = Vec::from_iter((0..=u16::MAX).map(f16::from_bits).filter(|value| value.is_finite()));
    rig.random.borrow_mut().shuffle(&mut values);
    let got = run::<f16>(rig, &WIDEN, values.len() as u32 / 128, &pod_collect_to_vec(&values), values.len())?;
    require_words("widened", &got, &Vec::from_iter(values.iter().map(|it| (it.to_f32() + 0.0).to_bits())), 4)
}

/// `matrix` in shared memory: atoms of 128-byte rows under the swizzle.
fn tile<T: Scalar>(rig: &Rig, matrix: &Matrix) -> Vec<u32> {
    let (rows, size) = (matrix.len(), size_of::<T>());
    let mut image = vec![0.0; rows * matrix[0].len()];
    for (row, values) in matrix.iter().enumerate() {
        for (byte, &value) in (0..).step_by(size).zip(values) {
            image[(byte / 128 * rows * 128 + swizzled(row, byte % 128)) / size] = value;
        }
    }
    encode::<T>(rig, image)
}

/// The probe's shared memory. What no product should read is NaN.
fn operands<T: Scalar>(rig: &Rig, Product { a, b, .. }: &Product) -> Vec<u32> {
    let unread = |rows: usize| vec![vec![f32::NAN; a[0].len()]; rows];
    let transpose = |matrix: &Matrix| -> Matrix {
        if T::KIND == ScalarKind::F32 {
            return unread(matrix.len());
        }
        (0..K).map(|column| matrix.iter().map(|row| row[column]).collect()).collect()
    };
    let mut shifted = unread(SHIFTED_ROWS);
    for (first_row, matrix) in SHIFTS.into_iter().zip([a, b]) {
        shifted[first_row as usize..].iter_mut().zip(matrix).for_each(|(to, row)| to.clone_from(row));
    }
    let with_gaps = a.chunks(8).flat_map(|group| [unread(8), group.to_vec()].concat()).collect();
    [a, &transpose(a), b, &transpose(b), &shifted, &with_gaps].map(|matrix| tile::<T>(rig, matrix)).concat()
}

fn wgmma<T: Scalar>(rig: &Rig) -> Outcome {
    const SUMS: usize = COLUMNS / 2;
    let (stream, k) = (&rig.stream, K * 2 / size_of::<T>());
    let (probe, forms) =
        if T::KIND == ScalarKind::F32 { (&WGMMA_TF32, &TF32_FORMS[..]) } else { (&WGMMA, &FORMS[..]) };
    let places = || (0..128 * SUMS).map(|index| sum_place(index / SUMS, index % SUMS));
    for product in Product::cases::<T>(rig, [ROWS, COLUMNS, k]) {
        let image = Words::upload(stream, &operands::<T>(rig, &product))?;
        let steps = (0..128).flat_map(|thread| (0..k).step_by(16).map(move |first| (thread, first)));
        let fragments = steps.flat_map(|(thread, first)| left_fragment(&product.a, thread, first));
        let fragments = Words::upload(stream, &encode::<T>(rig, fragments))?;
        let initial: Vec<u32> = places().map(|(row, column)| product.c[row][column].to_bits()).collect();
        for accumulate in [false, true] {
            let acc = Words::upload(stream, &initial.repeat(forms.len()))?;
            let params = Params {
                image: image.address(),
                fragments: fragments.address(),
                acc: acc.address(),
                accumulate,
            };
            // SAFETY: the three buffers have the sizes that `Params` documents.
            unsafe { conformance::launch::<T, _>(stream, probe, 1, &params, &[&image, &fragments], &acc) }?;
            for (&(form, columns), got) in forms.iter().zip(acc.download(stream)?.chunks(initial.len())) {
                let faults = places().zip(got).zip(&initial).filter_map(|((place, &got), &before)| {
                    if place.1 < columns {
                        return product.judge(place, accumulate, got);
                    }
                    (got != before).then(|| format!("at {place:?}: {before:#010x} became {got:#010x}"))
                });
                require_none(
                    &format!("{form}, {columns} columns, accumulate: {accumulate}"),
                    faults.collect(),
                )?;
            }
        }
    }
    Ok(())
}
