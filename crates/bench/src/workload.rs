//! What an op family provides for a case, with the op's types erased.

use std::cell::RefCell;

use ferrokern::{Comparison, Element, Float, Op, Plan, Stream, Tensor, bf16, f16};

use crate::case::Dtype;
use crate::inputs::Tensors;

/// Why a case has no time.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("wrong result: {0}")]
    Wrong(Comparison),
    #[error("wrong result: {0}")]
    Inconsistent(String),
    #[error("it has no naive form")]
    NoNaive,
    #[error(transparent)]
    Library(#[from] ferrokern::Error),
}

/// What to do with an op.
#[derive(Clone, Copy, Debug)]
pub enum Action<'a> {
    /// Queues what all the launches of a graph share, as the layers of a step do.
    Prepare,
    Launch,
    LaunchNaive,
    /// Launches it, and downloads what it takes to judge the output.
    Check,
    /// Adds its plan to this one, unless it is a whole model.
    Plan(&'a RefCell<Plan>),
}

/// What is left of an action once the GPU is done. After a check, it fails unless the output matches the reference.
pub type Verdict = Box<dyn FnOnce() -> Result<(), Failure>>;

impl Action<'_> {
    pub fn apply<T: Float, const R: usize>(
        self,
        stream: &Stream,
        op: impl Op<T, R>,
        output: &mut Tensor<T, R>,
    ) -> ferrokern::Result<Verdict> {
        self.apply_over(stream, op, output, Some(T::from_f32(f32::NAN)))
    }

    /// [`apply`](Self::apply) for any type of output. A check first fills it with `unwritten`, which is never right.
    /// An op that works in place has none.
    pub fn apply_over<T: Element, const R: usize>(
        self,
        stream: &Stream,
        op: impl Op<T, R>,
        output: &mut Tensor<T, R>,
        unwritten: Option<T>,
    ) -> ferrokern::Result<Verdict> {
        match self {
            Self::Prepare => {}
            Self::Launch => op.launch(stream, output)?,
            Self::LaunchNaive => op.launch_naive(stream, output)?,
            Self::Plan(plan) => {
                let (own, mut plan) = (op.plan(&*output)?, plan.borrow_mut());
                plan.launches.extend(own.launches);
                plan.warnings.extend(own.warnings);
            }
            Self::Check => return check(stream, &op, output, unwritten, |output| op.launch(stream, output)),
        }
        Ok(Box::new(|| Ok(())))
    }
}

fn check<T: Element, const R: usize>(
    stream: &Stream,
    op: &impl Op<T, R>,
    output: &mut Tensor<T, R>,
    unwritten: Option<T>,
    launch: impl FnOnce(&mut Tensor<T, R>) -> ferrokern::Result<()>,
) -> ferrokern::Result<Verdict> {
    // A comparison that samples rows still looks at those with a NaN, so none can stay unwritten.
    if let Some(unwritten) = unwritten {
        let unwritten = vec![unwritten; output.shape().iter().product()];
        stream.write(&mut *output, &unwritten)?;
    }
    let reference = op.reference(stream, &*output)?;
    launch(output)?;
    let actual = stream.download(&*output)?;
    Ok(Box::new(move || {
        let comparison = reference.compare(&actual)?;
        if comparison.passed() { Ok(()) } else { Err(Failure::Wrong(comparison)) }
    }))
}

/// An op that owns one set of inputs and outputs.
pub type BufferSet = Box<dyn FnMut(&Stream, Action) -> ferrokern::Result<Verdict>>;

/// An op of a given shape, for any floating-point type.
pub trait FloatOp: 'static {
    fn buffer_set<T: Float>(&self, tensors: &mut Tensors) -> ferrokern::Result<BufferSet>;

    /// The floating-point operations of one launch, for an op that is measured by them.
    fn operations(&self) -> Option<f64> {
        None
    }
}

type MakeSet = dyn Fn(&mut Tensors) -> ferrokern::Result<BufferSet>;

/// A case that the library has an op for.
pub struct Workload {
    pub operations: Option<f64>,
    pub buffer_set: Box<MakeSet>,
}

impl Workload {
    /// `None` if `dtype` is a quantized type.
    pub fn of_floats<O: FloatOp>(dtype: Dtype, op: O) -> Option<Self> {
        let buffer_set = match dtype {
            Dtype::F16 => O::buffer_set::<f16>,
            Dtype::Bf16 => O::buffer_set::<bf16>,
            Dtype::F32 => O::buffer_set::<f32>,
            Dtype::I8 | Dtype::E4m3 | Dtype::W4a16 | Dtype::WeightOnly(_) | Dtype::E4m3Blocks => {
                return None;
            }
        };
        Some(Self {
            operations: op.operations(),
            buffer_set: Box::new(move |tensors| buffer_set(&op, tensors)),
        })
    }
}

#[cfg(test)]
mod tests {
    use ferrokern::{Activation, Arch, BiasActivation, Device};

    use super::*;

    #[test]
    fn a_wrong_or_unwritten_output_fails_the_check() {
        let stream = Device::simulated(Arch::Sm80).stream().unwrap();
        // The right answer is zeros, which is also what a new output holds.
        let (x, mut y) = (stream.upload(&[-1f32; 4], [4]).unwrap(), stream.zeros([4]).unwrap());
        let identity = BiasActivation::new(&x);
        let relu = identity.activation(Activation::Relu);

        assert!(matches!(
            check(&stream, &relu, &mut y, Some(f32::NAN), |_| Ok(())).unwrap()(),
            Err(Failure::Wrong(_))
        ));
        assert!(matches!(
            check(&stream, &relu, &mut y, Some(f32::NAN), |y| identity.launch(&stream, y)).unwrap()(),
            Err(Failure::Wrong(_))
        ));
        check(&stream, &relu, &mut y, Some(f32::NAN), |y| relu.launch(&stream, y)).unwrap()().unwrap();
    }
}
