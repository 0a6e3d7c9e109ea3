//! The tiny model's embeddings, by plain loops in f64.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use crate::tiny::{EPSILON, HEADS, HIDDEN, LAYERS, TinyModel};

pub type Rows = Vec<Vec<f64>>;

/// The distance allowed between unit vectors, for a model run in f16: four times its rounding error.
pub const F16_TOLERANCE: f64 = 2e-3;

pub fn gelu(x: f64) -> f64 {
    x * (1.0 + libm::erf(x * FRAC_1_SQRT_2)) / 2.0
}

pub fn gelu_tanh(x: f64) -> f64 {
    x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh()) / 2.0
}

pub fn embedding(model: &TinyModel, ids: &[u32], activation: fn(f64) -> f64) -> Vec<f64> {
    unit(&mean(&states(model, ids, activation)))
}

/// The last hidden state of each token.
pub fn states(model: &TinyModel, ids: &[u32], activation: fn(f64) -> f64) -> Rows {
    let [words, positions, segments] = ["word", "position", "token_type"]
        .map(|table| rows(model, &format!("embeddings.{table}_embeddings.weight")));
    let input = |(&id, position): (&u32, &Vec<f64>)| add(&add(&words[id as usize], position), &segments[0]);
    let mut x = norm(model, "embeddings.LayerNorm", ids.iter().zip(&positions).map(input).collect());

    for layer in 0..LAYERS {
        let name = |part: &str| format!("encoder.layer.{layer}.{part}");
        let [query, key, value] =
            ["query", "key", "value"].map(|part| dense(model, &name(&format!("attention.self.{part}")), &x));
        let update = dense(model, &name("attention.output.dense"), &attention(&query, &key, &value));
        x = norm(model, &name("attention.output.LayerNorm"), add_rows(&x, &update));

        let mut expanded = dense(model, &name("intermediate.dense"), &x);
        expanded.iter_mut().flatten().for_each(|element| *element = activation(*element));
        let update = dense(model, &name("output.dense"), &expanded);
        x = norm(model, &name("output.LayerNorm"), add_rows(&x, &update));
    }
    x
}

pub fn mean(rows: &[Vec<f64>]) -> Vec<f64> {
    (0..HIDDEN).map(|i| rows.iter().map(|row| row[i]).sum::<f64>() / rows.len() as f64).collect()
}

pub fn unit(vector: &[f64]) -> Vec<f64> {
    vector.iter().map(|element| element / dot(vector, vector).sqrt()).collect()
}

/// The Euclidean distance, which is NaN if any element is.
pub fn distance(actual: &[f32], expected: &[f64]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    actual.iter().zip(expected).map(|(&a, b)| (f64::from(a) - b).powi(2)).sum::<f64>().sqrt()
}

fn attention(queries: &Rows, keys: &Rows, values: &Rows) -> Rows {
    const DIM: usize = HIDDEN / HEADS;
    let attend = |query: &Vec<f64>| {
        let mut output = Vec::new();
        for head in (0..HEADS).map(|head| head * DIM..(head + 1) * DIM) {
            let score = |key: &Vec<f64>| dot(&query[head.clone()], &key[head.clone()]) / (DIM as f64).sqrt();
            let weights: Vec<f64> = keys.iter().map(|key| score(key).exp()).collect();
            let total: f64 = weights.iter().sum();
            output
                .extend(head.map(|i| weights.iter().zip(values).map(|(w, v)| w * v[i]).sum::<f64>() / total));
        }
        output
    };
    queries.iter().map(attend).collect()
}

fn dense(model: &TinyModel, name: &str, input: &Rows) -> Rows {
    let (weight, bias) = (rows(model, &format!("{name}.weight")), vector(model, &format!("{name}.bias")));
    input.iter().map(|x| weight.iter().zip(&bias).map(|(row, bias)| dot(x, row) + bias).collect()).collect()
}

pub fn norm(model: &TinyModel, name: &str, input: Rows) -> Rows {
    let (weight, bias) = (vector(model, &format!("{name}.weight")), vector(model, &format!("{name}.bias")));
    let normalise = |x: &Vec<f64>| {
        let mean = x.iter().sum::<f64>() / HIDDEN as f64;
        let variance = x.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / HIDDEN as f64;
        (0..HIDDEN).map(|i| (x[i] - mean) / (variance + EPSILON).sqrt() * weight[i] + bias[i]).collect()
    };
    input.iter().map(normalise).collect()
}

pub fn vector(model: &TinyModel, name: &str) -> Vec<f64> {
    model.weights[name].values.iter().copied().map(f64::from).collect()
}

pub fn rows(model: &TinyModel, name: &str) -> Rows {
    vector(model, name).chunks(model.weights[name].shape[1]).map(<[f64]>::to_vec).collect()
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub fn add(a: &[f64], b: &[f64]) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| a + b).collect()
}

pub fn add_rows(a: &Rows, b: &Rows) -> Rows {
    a.iter().zip(b).map(|(a, b)| add(a, b)).collect()
}
