//! A warp's own `cp.async` pipeline over 16 rows of a [regular](super::Weight::is_regular) weight, for a product that
//! takes K in order.
//!
//! In each step, lane `l` copies unit `l % 4` of its quad's two rows, and decodes that unit's scales. It then reads its
//! quarter of each of the four units, and gets their factors by shuffles.

use core::array;

use ferrokern_simt::{Half, Shared, Vector, copy, mma, thread, warp};

use super::Codes;
use super::encoding::{Decoder, Factors};
use super::rows::{Rows, Scales};

/// Units of a row in a step.
pub const STEP_UNITS: u32 = 4;
/// The shared memory of a pipeline: four stages of 8-bit values, or more of narrower ones. Eight warps then have at least
/// 48 KiB in flight.
pub const BYTES: u32 = 4 * stage_bytes(8);

const MOST_STAGES: u32 = 6;
const COARSE_BYTES: u32 = warp::LANES * 8;
const SCALE_BYTES: u32 = COARSE_BYTES + warp::LANES * 4;

/// A stage has the coarse and the fine plane, then both rows' low plane, then their high plane.
const fn stage_bytes(unit_words: u32) -> u32 {
    SCALE_BYTES + 2 * warp::LANES * 4 * unit_words
}

/// Where a stage keeps the vector of a `unit` and a `quad` of lanes. The XOR spares `ldmatrix` any bank conflict. It
/// keeps a quad's vectors together, since L2 would otherwise get a request for each, and take twice the time.
fn slot(quad: u32, unit: u32) -> u32 {
    4 * quad + (unit ^ (quad / 2))
}

/// The pipeline. The whole warp makes each call.
pub(crate) struct WeightPipeline {
    rows: Rows,
    first: Shared<u8>,
    /// From the first stage to the one that is read next.
    offset: u32,
    /// The first unit of the next step to be copied, and the end of the steps.
    next: u32,
    end: u32,
}

impl WeightPipeline {
    /// Starts filling the stages at `first` with the first steps from the unit `start` to `end`.
    #[inline(always)]
    pub fn start(rows: Rows, first: Shared<u8>, [start, end]: [u32; 2]) -> Self {
        let mut pipeline = Self { rows, first, offset: 0, next: start, end };
        for _ in 0..thread::opaque(pipeline.stages()) {
            thread::keep_rolled();
            pipeline.refill();
        }
        pipeline
    }

    fn words(&self) -> [u32; 2] {
        self.rows.encoding().codes.plane_words()
    }

    fn stage_bytes(&self) -> u32 {
        stage_bytes(self.words()[0] + self.words()[1])
    }

    fn stages(&self) -> u32 {
        (BYTES / self.stage_bytes()).min(MOST_STAGES)
    }

    /// The start of the low or the high plane in the stage.
    fn plane<U>(&self, plane: usize) -> Shared<U> {
        self.first.bytes_on(self.offset + stage_bytes(if plane == 0 { 0 } else { self.words()[0] }))
    }

    fn scales(&self) -> (Shared<[u32; 2]>, Shared<u32>) {
        let (stage, lane) = (self.first.at(self.offset), warp::lane());
        (stage.cast().at(lane), stage.bytes_on(COARSE_BYTES).at(lane))
    }

    /// Starts copying the next step into the stage that was read last. Units past the end of K are copies of the last.
    #[inline(always)]
    fn refill(&mut self) {
        let (rows, lane, exists) = (&self.rows, warp::lane(), self.next < self.end);
        let unit = (self.next + lane % STEP_UNITS).min(rows.units - 1);
        for plane in 0..2 {
            match self.words()[plane] {
                0 => {}
                1 => copy::start_if(self.plane::<[u32; 2]>(plane).at(lane), rows.narrow(unit), exists),
                2 => copy::start_if(self.plane::<[u32; 4]>(plane).at(lane), rows.narrow(unit), exists),
                _ => (0..2).for_each(|row| {
                    let target = self.plane(plane).at(row * warp::LANES + slot(lane / 4, lane % 4));
                    copy::start_if(target, rows.vector(plane, row, unit), exists);
                }),
            }
        }
        let ((coarse, fine), [has_coarse, has_fine]) = (self.scales(), rows.encoding().scaling.planes());
        if has_coarse {
            copy::start_if(coarse, rows.coarse(unit), exists);
        }
        if has_fine {
            copy::start_if(fine, rows.fine(unit), exists);
        }
        copy::commit();
        let is_last = self.offset == (self.stages() - 1) * self.stage_bytes();
        self.offset = if is_last { 0 } else { self.offset + self.stage_bytes() };
        self.next += STEP_UNITS;
    }

    /// Waits for the oldest step, and reads it. Units past the end of K decode as zeros: the input is zero there, but
    /// an infinite weight would still make NaN.
    #[inline(always)]
    pub fn read<T: Half>(&mut self) -> Step {
        match self.stages() {
            4 => copy::wait::<3>(),
            5 => copy::wait::<4>(),
            _ => copy::wait::<5>(),
        }
        let (encoding, lane) = (self.rows.encoding(), warp::lane());
        let ((coarse, fine), [has_coarse, has_fine]) = (self.scales(), encoding.scaling.planes());
        let coarse = if has_coarse { coarse.load() } else { [0; 2] };
        let scales = Scales { coarse, fine: if has_fine { fine.load() } else { 0 } };
        let exists = self.next + lane % STEP_UNITS < self.rows.units + self.stages() * STEP_UNITS;
        let scales = if exists { scales } else { Scales::default() };
        warp::sync();
        let load = |plane: usize, row: u32| match self.words()[plane] {
            0 => [0; 4],
            4 => {
                let vectors = self.plane::<Vector<u32>>(plane).at(row * warp::LANES);
                mma::load_matrices::<u32, false>(vectors.at(slot(lane % 8, lane / 8)))
            }
            bits => {
                let (word, shift) = Codes::high_share(bits, lane % 4);
                let first = self.plane::<u32>(plane).at((lane / 4 * 8 + row) * bits + word);
                array::from_fn(|unit| first.at(unit as u32 * 2 * bits).load() >> shift)
            }
        };
        let words = [[load(0, 0), load(1, 0)], [load(0, 1), load(1, 1)]];
        warp::sync();
        self.refill();
        let decoder = encoding.for_products::<T>();
        let factors = |row: usize| decoder.factors::<T>(scales.of(row).0, scales.of(row).1);
        Step { decoder, words, factors: [factors(0), factors(1)] }
    }
}

/// A lane's share of a step.
pub(crate) struct Step {
    decoder: Decoder,
    /// By row, plane and unit.
    words: [[[u32; STEP_UNITS as usize]; 2]; 2],
    /// Those of its own unit in each row.
    factors: [Factors; 2],
}

impl Step {
    /// The two left operands that one `unit` of the step becomes. The whole warp calls this.
    #[inline(always)]
    pub fn decode<T: Half>(&self, unit: usize) -> [[u32; 4]; 2] {
        let decode = |row: usize| {
            let factors = self.decoder.broadcast(self.factors[row], warp::lane() / 4 * 4 + unit as u32);
            // Every lane's share now lies where that of its quad's first lane would.
            let words = [self.words[row][0][unit], 0, 0, 0, self.words[row][1][unit], 0, 0, 0];
            self.decoder.pairs::<T, 4>(words, factors, [0, 4, 8, 12])
        };
        let pairs = [decode(0), decode(1)];
        array::from_fn(|step| array::from_fn(|i| pairs[i % 2][2 * step + i / 2]))
    }
}
