//! The grammar of a case list. A line is `OP/DTYPE/SHAPE[/OPTION]`, then its two targets or neither.

use std::str::FromStr;

use crate::formats::Format;

/// One problem to time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Case {
    /// As written, which is its key in the results.
    pub name: String,
    pub op: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub option: Option<String>,
}

/// The type of a case's inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    F16,
    Bf16,
    F32,
    I8,
    E4m3,
    W4a16,
    /// A published format of weights, with an input of bf16.
    WeightOnly(Format),
    /// FP8 with scales for blocks.
    E4m3Blocks,
}

/// What is wrong with a line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("`{0}` is not OP/DTYPE/SHAPE[/OPTION]")]
    Form(String),
    #[error(
        "`{0}` is not a type: expected f16, bf16, f32, i8, e4m3, w4a16 or another that yardstick/cases.txt names"
    )]
    Dtype(String),
    #[error("`{0}` is not a shape: expected positive sizes joined by x, as in 32x4096")]
    Shape(String),
    #[error("`{0}` is not a group: expected sequences x queries x keys, with no more queries than keys")]
    Group(String),
    #[error("{op} takes {expected} sizes, not {got}")]
    Rank { op: String, expected: usize, got: usize },
    #[error("a case is followed by two targets or none, not {0}")]
    TargetCount(usize),
    #[error("`{0}` is not a target: expected a positive number or -")]
    Target(String),
}

/// A [`Malformed`] line, counted from 1.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {fault}")]
pub struct LineError {
    pub line: usize,
    pub fault: Malformed,
}

impl Case {
    /// The shape, for an op that takes `N` sizes.
    pub fn sizes<const N: usize>(&self) -> Result<[usize; N], Malformed> {
        let wrong_rank = |_| Malformed::Rank { op: self.op.clone(), expected: N, got: self.shape.len() };
        self.shape.as_slice().try_into().map_err(wrong_rank)
    }
}

impl FromStr for Dtype {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        Ok(match text {
            "f16" => Self::F16,
            "bf16" => Self::Bf16,
            "f32" => Self::F32,
            "i8" => Self::I8,
            "e4m3" => Self::E4m3,
            "w4a16" => Self::W4a16,
            "e4m3b" => Self::E4m3Blocks,
            _ => Self::WeightOnly(Format::named(text).ok_or_else(|| Malformed::Dtype(text.to_owned()))?),
        })
    }
}

impl FromStr for Case {
    type Err = Malformed;

    fn from_str(name: &str) -> Result<Self, Malformed> {
        let (op, dtype, shape, option) = match name.split('/').collect::<Vec<_>>()[..] {
            [op, dtype, shape] if is_word(op) => (op, dtype, shape, None),
            [op, dtype, shape, option] if is_word(op) && option.split('+').all(is_word) => {
                (op, dtype, shape, Some(option))
            }
            _ => return Err(Malformed::Form(name.to_owned())),
        };
        Ok(Self {
            name: name.to_owned(),
            op: op.to_owned(),
            dtype: dtype.parse()?,
            shape: parse_sizes(shape)?,
            option: option.map(str::to_owned),
        })
    }
}

/// Positive sizes that are joined by `x`.
pub fn parse_sizes(text: &str) -> Result<Vec<usize>, Malformed> {
    let sizes: Option<_> = text.split('x').map(|size| size.parse().ok().filter(|&size| size > 0)).collect();
    sizes.ok_or_else(|| Malformed::Shape(text.to_owned()))
}

fn is_word(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// Parses a case list, and hands each case to `resolve`, whose complaints get the line's number too.
pub fn parse_list<T>(
    text: &str,
    resolve: impl Fn(Case) -> Result<T, Malformed>,
) -> Result<Vec<T>, LineError> {
    let mut resolved = Vec::new();
    for (line, content) in (1..).zip(text.lines()) {
        if let [name, targets @ ..] = &content.split_whitespace().collect::<Vec<_>>()[..]
            && !name.starts_with('#')
        {
            let case = name.parse().and_then(|case| check_targets(targets).and_then(|()| resolve(case)));
            resolved.push(case.map_err(|fault| LineError { line, fault })?);
        }
    }
    Ok(resolved)
}

/// Only `compare.py` uses the targets, but a mistake in them should show before the GPU's time is spent.
fn check_targets(targets: &[&str]) -> Result<(), Malformed> {
    if !matches!(targets.len(), 0 | 2) {
        return Err(Malformed::TargetCount(targets.len()));
    }
    let is_valid =
        |target: &str| target == "-" || target.parse().is_ok_and(|x: f64| x.is_finite() && x > 0.0);
    match targets.iter().find(|target| !is_valid(target)) {
        Some(&target) => Err(Malformed::Target(target.to_owned())),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_has_comments_blank_lines_and_optional_targets() {
        let text = "# a comment\n\nlinear/bf16/8x24x16/bias_gelu  1.00  -\n  \nsoftmax/f32/7\n";
        let cases = parse_list(text, Ok).unwrap();
        let linear = Case {
            name: "linear/bf16/8x24x16/bias_gelu".into(),
            op: "linear".into(),
            dtype: Dtype::Bf16,
            shape: vec![8, 24, 16],
            option: Some("bias_gelu".into()),
        };
        let softmax = Case {
            name: "softmax/f32/7".into(),
            op: "softmax".into(),
            dtype: Dtype::F32,
            shape: vec![7],
            option: None,
        };
        assert_eq!(cases, [linear, softmax]);
    }

    #[test]
    fn a_malformed_line_is_named_with_its_fault() {
        for (content, fault) in [
            ("transpose/f16", Malformed::Form("transpose/f16".into())),
            ("/f16/2x2", Malformed::Form("/f16/2x2".into())),
            ("transpose/f16/2x2/", Malformed::Form("transpose/f16/2x2/".into())),
            ("transpose/f16/2x2/a/b", Malformed::Form("transpose/f16/2x2/a/b".into())),
            ("transpose/f16/2x2/a+", Malformed::Form("transpose/f16/2x2/a+".into())),
            ("transpose/f61/2x2", Malformed::Dtype("f61".into())),
            ("transpose/f16/2x", Malformed::Shape("2x".into())),
            ("transpose/f16/2x0", Malformed::Shape("2x0".into())),
            ("transpose/f16/2x-2", Malformed::Shape("2x-2".into())),
            ("transpose/f16/2x99999999999999999999", Malformed::Shape("2x99999999999999999999".into())),
            ("transpose/f16/2x2x2", Malformed::Rank { op: "transpose".into(), expected: 2, got: 3 }),
            ("transpose/f16/2x2 1.00", Malformed::TargetCount(1)),
            ("transpose/f16/2x2 1.00 fast", Malformed::Target("fast".into())),
            ("transpose/f16/2x2 nan -", Malformed::Target("nan".into())),
        ] {
            let text = format!("# a comment\ntranspose/f32/1x1\n{content}\n");
            assert_eq!(parse_list(&text, |case| case.sizes::<2>()), Err(LineError { line: 3, fault }));
        }
    }
}
