//! The usual epilogue of an INT8 network: scale, bias, perhaps a residual of `i8` and ReLU, and an output of `i8`.
//!
//! Most such layers have a short K, so this is where their time goes. ReLU commutes with the output's factor. So that
//! is folded into the scales and biases, and ReLU applies to four rounded bytes at a time.

use core::array;

use ferrokern_simt::math::{fma, permute_bytes};
use ferrokern_simt::warp::{self, LANES};
use ferrokern_simt::{Float, Shared, copy, mma, thread};

use super::convolution::{part_vector, staged_bytes};
use super::{BUFFER_BYTES, Buffer, MAX_RUNS, Output, PART_COLUMNS, PART_TILES, Part};
use crate::gemm::epilogue::{Fusion, ScaleAndBias, combine};
use crate::gemm::schedule::TileOrigin;
use crate::parts::activation::Activation;
use crate::parts::fragment::{self, WarpTile};
use crate::parts::vectors::opaque_pointer;

/// The scale and the bias of each of a part's columns, in the half of its `buffer` that bytes leave free.
fn terms<T>(buffer: Shared<Buffer<T>>) -> Shared<[f32; 2]> {
    buffer.bytes_on(BUFFER_BYTES / 2)
}

impl<F: Fusion> Output<'_, F> {
    pub(super) fn requantizes(&self) -> bool {
        F::IS_CONVOLUTION && F::IS_SCALED && self.params.epilogue.folds_factor
    }

    /// Takes sums of `i8` through the whole epilogue. `runs` are the scales and biases of their columns.
    pub(super) fn requantize<const N: usize>(
        &self,
        sums: &WarpTile<N>,
        runs: [ScaleAndBias; MAX_RUNS],
        origin: TileOrigin,
    ) {
        let (epilogue, (parts, _), lane) =
            (&self.params.epilogue, sums.as_chunks::<PART_TILES>(), fragment::opaque_lane());
        let window = epilogue.window::<i8>(&epilogue.output, origin, self.params.width);
        // This lane stores the same vector of two rows in each part.
        let (rows, vector) = ([lane / 4, lane / 4 + 8], lane % 4);
        let targets = rows.map(|row| {
            opaque_pointer(window.origin.at(row as usize * window.row_stride + 16 * vector as usize))
        });
        let ends = rows.map(|row| {
            thread::opaque(if row < window.rows { window.columns.saturating_sub(16 * vector) } else { 0 })
        });
        copy::wait::<0>();
        for (part, done) in (0..N / PART_TILES).map(|part| (part, part as u32 * PART_COLUMNS)) {
            if done >= window.columns {
                return;
            }
            let buffer = self.buffer(self.filled + part as u32);
            self.stage_terms(buffer, [runs[2 * part], runs[2 * part + 1]], lane);
            self.stage_bytes(buffer, &self.results(buffer, &parts[part], lane), lane);
            for half in 0..2 {
                // Each word has a pair of columns from either of two fragments.
                let [a, b, c, d] = part_vector::<i8, _>(buffer, rows[half], vector).load().words;
                let words = [(a, b, 0x5410), (c, d, 0x5410), (a, b, 0x7632), (c, d, 0x7632)];
                let words = words.map(|(low, high, selector)| permute_bytes(low, high, selector));
                if done < ends[half] {
                    targets[half].at(done as usize).cast().store(words);
                }
            }
        }
    }

    fn stage_terms(&self, buffer: Shared<Buffer<F::Output>>, runs: [ScaleAndBias; 2], lane: u32) {
        let (epilogue, factor) = (&self.params.epilogue, self.params.epilogue.output_factor);
        for (run, column) in (0..2).map(|run| (runs[run], run as u32 * LANES + lane)) {
            let scale = f32::from_bits(run.scale) * (epilogue.alpha * factor);
            terms(buffer).at(column).store([scale, F::Output::from_word(run.bias, 0) * factor]);
        }
        warp::sync();
    }

    /// A part's results before ReLU, in the output's steps.
    fn results(&self, buffer: Shared<Buffer<F::Output>>, sums: &Part, lane: u32) -> Part {
        let epilogue = &self.params.epilogue;
        let results: Part = array::from_fn(|tile| {
            let own: [f32; 4] = terms(buffer).at(8 * tile as u32 + lane % 4 * 2).cast().load();
            array::from_fn(|i| fma(sums[tile][i].to_bits() as i32 as f32, own[i % 2 * 2], own[i % 2 * 2 + 1]))
        });
        if !epilogue.has_addends {
            return results;
        }
        thread::keep_branch();
        let scale = epilogue.addends[0].scale * epilogue.output_factor;
        combine(results, staged_bytes(buffer, lane), |sum, term| fma(term, scale, sum))
    }

    /// Rounds a part into the `buffer`, and applies the activation.
    fn stage_bytes(&self, buffer: Shared<Buffer<F::Output>>, results: &Part, lane: u32) {
        // With a selector's high bit, a byte becomes eight copies of its sign.
        let signs = if self.params.epilogue.activation == Activation::RELU { 0xba98 } else { 0x4444 };
        let word = |vector: usize, half: usize| {
            let bytes = i8::to_word(|i| results[2 * vector + i / 2][2 * half + i % 2]);
            bytes & !permute_bytes(bytes, 0, signs)
        };
        warp::sync();
        for half in 0..2 {
            let place = part_vector::<i8, _>(buffer, 8 * half as u32 + lane % 8, lane / 8);
            mma::store_matrices::<_, false>(place, array::from_fn(|vector| word(vector, half)));
        }
        warp::sync();
    }
}
