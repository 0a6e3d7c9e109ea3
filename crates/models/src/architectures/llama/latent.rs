//! Latent attention (MLA). The keys' up-projection is applied to the queries instead, and the values' to the output, so
//! every head attends over the cache as it is stored.

use ferrokern::{Float, MatMul, Op, Result, RmsNorm, Stream, Tensor};

use super::LlamaSettings;
use super::layer::Modules;
use super::names::{LATENT_KEYS, LATENT_QUERIES};
use crate::decoder::{Input, Latent, LatentBuffers, PagedCache, Places, Projection, Weights};

/// Transformers gives the two inner norms this, whatever `rms_norm_eps` is.
const EPSILON: f32 = 1e-6;
/// Swaps the tokens and the heads, so that the heads are a product's batch.
const HEADS_FIRST: [usize; 3] = [1, 0, 2];

pub struct LatentAttention<T> {
    sizes: Latent,
    /// It gives the queries, or their compression, and then each token's latent values and key.
    pub down: Projection<T>,
    /// If the queries are compressed, their norm and what expands them.
    queries: Option<(Tensor<T, 1>, Projection<T>)>,
    norm: Tensor<T, 1>,
    /// For each head, the rows of its keys and then those of its values.
    up: Tensor<T, 2>,
}

/// The activations that it reads and writes.
pub struct Buffers<'a, T> {
    pub fused: &'a Tensor<T, 2>,
    pub latent: &'a mut LatentBuffers<T>,
    pub query: &'a mut Tensor<T, 3>,
    pub mixed: &'a mut Input<T>,
}

impl<T: Float> LatentAttention<T> {
    pub fn new<W: Weights<T>>(modules: &mut Modules<W>, sizes: Latent) -> Result<Self, W::Error> {
        let (settings, [q_a, q_norm, q_b], [kv_a, kv_norm, kv_b]) =
            (modules.settings, LATENT_QUERIES, LATENT_KEYS);
        let (dimensions, Latent { width, query_rank, plain_dim, value_dim, .. }) =
            (settings.dimensions, sizes);
        let query_width = sizes.query_width(dimensions.heads);
        let first = query_rank.map_or((settings.names.qkv[0], query_width), |rank| (q_a, rank));
        let up_shape = [dimensions.heads.saturating_mul(plain_dim.saturating_add(value_dim)), width];
        Ok(Self {
            sizes,
            down: modules.projection(&[first, (kv_a, dimensions.head_dim)], dimensions.hidden, false)?,
            queries: match query_rank {
                Some(rank) => Some((
                    modules.norm(q_norm, rank)?,
                    modules.projection(&[(q_b, query_width)], rank, false)?,
                )),
                None => None,
            },
            norm: modules.norm(kv_norm, width)?,
            up: modules.weights.matrix(&settings.name(modules.layer, kv_b, "weight"), up_shape)?,
        })
    }

    /// Queues all from the output of [`down`](Self::down) to that of the heads.
    pub fn launch(
        &self,
        stream: &Stream,
        settings: &LlamaSettings,
        (cache, layer, places): (&mut PagedCache<T>, usize, &Places),
        Buffers { fused, latent, query, mixed }: Buffers<T>,
    ) -> Result<()> {
        let (Latent { width, plain_dim, rotary_dim, value_dim, .. }, [tokens, heads, row]) =
            (self.sizes, query.shape());
        let start = fused.shape()[1] - row;
        let (mut queries, rows) = (fused.view().slice(1, ..start)?, fused.view().slice(1, start..)?);
        if let Some((norm, projection)) = &self.queries {
            latent.compressed.normalize(stream, RmsNorm::new(queries, norm).epsilon(EPSILON))?;
            projection.of(&latent.compressed).launch(stream, &mut latent.queries)?;
            queries = latent.queries.view();
        }
        let queries = queries.reshape([tokens, heads, plain_dim + rotary_dim])?;
        let up = self.up.view().reshape([heads, plain_dim + value_dim, width])?;
        let (absorbed, rotated) = query.view_mut().split_at_mut(2, width)?;
        MatMul::new(queries.slice(2, ..plain_dim)?.permute(HEADS_FIRST)?, up.slice(1, ..plain_dim)?)
            .launch(stream, absorbed.permute(HEADS_FIRST)?)?;
        let rope =
            settings.rope(layer, queries.slice(2, plain_dim..)?, places.positions, None).epsilon(EPSILON);
        cache.rotate_and_append_latent(stream, layer, rope, (rows, self.norm.view()), places, rotated)?;
        cache.attend(stream, layer, query.view(), places, &mut latent.attended)?;
        let attended = latent.attended.floats.view().reshape([tokens, heads, width])?.permute(HEADS_FIRST)?;
        let values = MatMul::new(attended, up.slice(1, plain_dim..)?.transpose());
        mixed.fill(stream, |rows| {
            values.launch(stream, rows.view_mut().reshape([tokens, heads, value_dim])?.permute(HEADS_FIRST)?)
        })
    }
}
