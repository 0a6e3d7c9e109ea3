use std::collections::HashMap;

use super::{CacheAppend, Norms, Rotation};
use crate::reference::{Expected, F32_ROUNDING, Tolerance, fetch, sum_error};
use crate::{Element, Float, Reference, Result, Stream, View, e4m3};

fn exact(elements: &[f32]) -> Vec<Expected> {
    elements.iter().map(|&element| Expected { value: element.into(), slack: 0.0 }).collect()
}

fn normalized<T: Float>(head: &[f32], weights: &[f32], epsilon: f32, weight_offset: f32) -> Vec<Expected> {
    let squares: f64 = head.iter().map(|&x| f64::from(x).powi(2)).sum();
    let size = (squares / head.len() as f64 + f64::from(epsilon)).sqrt();
    let element = |(&x, &weight): (&f32, &f32)| {
        let value = f64::from(x) / size * (f64::from(weight) + f64::from(weight_offset));
        // Besides the sum, the root and the products round, and the result is rounded to `T`.
        let slack = (sum_error(head.len()) + 4.0 * F32_ROUNDING) * value.abs() + T::last_place(value);
        Expected { value, slack }
    };
    head.iter().zip(weights).map(element).collect()
}

pub fn rotated<T: Float>(
    stream: &Stream,
    input: View<T, 3>,
    norms: Norms<T>,
    rotation: Rotation,
) -> Result<Reference> {
    let (shape @ [_, heads, dim], interleaved) = (input.shape(), rotation.interleaved);
    let (input, frequencies) = (fetch(stream, input)?, fetch(stream, rotation.frequencies)?);
    let (positions, scale) = (stream.download(rotation.positions)?, f64::from(rotation.scale));
    let Norms { weight, epsilon, weight_offset, .. } = norms;
    let weights = weight.map(|weight| fetch(stream, weight)).transpose()?;
    Ok(Reference::new(&shape, move |row| {
        let head = &input[row * dim..][..dim];
        let mut head = match &weights {
            Some(weights) => normalized::<T>(head, weights, epsilon, weight_offset),
            None => exact(head),
        };
        for (pair, &frequency) in frequencies.iter().enumerate() {
            let [i, j] =
                if interleaved { [2 * pair, 2 * pair + 1] } else { [pair, frequencies.len() + pair] };
            let angle = f64::from(positions[row / heads]) * f64::from(frequency);
            let ((sin, cos), x, y) = (angle.sin_cos(), scale * head[i].value, scale * head[j].value);
            // The kernels keep the angle as the sum of two `f32`s.
            let own = (8.0 + 8.0 * F32_ROUNDING * angle.abs()) * F32_ROUNDING * (x.abs() + y.abs());
            let slack = |along: usize, across: usize| {
                own + scale.abs() * (head[along].slack * cos.abs() + head[across].slack * sin.abs())
            };
            (head[i], head[j]) = (
                Expected { value: x * cos - y * sin, slack: slack(i, j) },
                Expected { value: y * cos + x * sin, slack: slack(j, i) },
            );
        }
        head
    }))
}

pub fn appended<T: Float, C: Element>(
    stream: &Stream,
    op: &CacheAppend<T, C>,
    cache: View<C, 4>,
) -> Result<Reference> {
    let shape @ [_, _, heads, dim] = cache.shape();
    let (key, before) = (fetch(stream, op.key)?, fetch(stream, cache)?);
    let token_in: HashMap<i32, usize> = stream.download(op.slots)?.into_iter().zip(0..).collect();
    let scales = op.scales[0].map(|scales| fetch(stream, scales)).transpose()?;
    let head = move |row: usize| {
        let token = i32::try_from(row / heads).ok().and_then(|slot| token_in.get(&slot));
        let new = token.map(|token| &key[(token * heads + row % heads) * dim..][..dim]);
        match (new, scales.as_ref().map(|scales| scales[row % scales.len()])) {
            (Some(new), None) => exact(new),
            (Some(new), Some(scale)) if scale > 0.0 && scale.is_finite() => {
                exact(&Vec::from_iter(new.iter().map(|x| e4m3::from_f32(x / scale).to_f32())))
            }
            _ => exact(&before[row * dim..][..dim]),
        }
    };
    Ok(Reference { tolerance: Tolerance::None, ..Reference::new(&shape, head) })
}
