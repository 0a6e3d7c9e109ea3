//! A ResNet's layers, in the order that they run.

/// Four buffers serve a block: its input, its shortcut, and two for its own layers. The pixels have one more.
pub const BUFFERS: usize = 5;
pub const PIXELS: usize = 4;

/// The sizes of a ResNet.
#[derive(Clone, Debug)]
pub struct ResNetLayout {
    pub(super) stem: usize,
    /// For each stage, its blocks and their output's channels.
    pub(super) stages: Vec<(usize, usize)>,
    pub(super) has_bottlenecks: bool,
    pub(super) halves_first_stage: bool,
    /// Whether a bottleneck has its stride in its first layer, as the first ResNets had.
    pub(super) strides_early: bool,
}

/// One of a ResNet's convolutions. Stages, blocks and layers count from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// The first.
    Stem,
    /// Of a stage and a block, the layer of this index.
    Layer(usize, usize, usize),
    /// Of a stage and a block, the projection of its input.
    Shortcut(usize, usize),
}

/// A convolution, or without a `part` the stem's pool.
#[derive(Clone, Copy)]
pub struct Layer {
    pub part: Option<Part>,
    /// Filters, channels, rows and columns.
    pub filters: [usize; 4],
    pub stride: usize,
    pub has_relu: bool,
    /// Each is a buffer.
    pub input: usize,
    pub residual: Option<usize>,
    pub output: usize,
}

impl Layer {
    /// Each is padded by half its filter.
    pub fn output_shape(&self, [images, height, width, _]: [usize; 4]) -> [usize; 4] {
        [images, height.div_ceil(self.stride), width.div_ceil(self.stride), self.filters[0]]
    }
}

impl ResNetLayout {
    /// The usual ResNet of this depth: 18, 34, 50, 101 or 152.
    pub fn of_depth(depth: usize) -> Option<Self> {
        let blocks = match depth {
            18 => [2; 4],
            34 | 50 => [3, 4, 6, 3],
            101 => [3, 4, 23, 3],
            152 => [3, 8, 36, 3],
            _ => return None,
        };
        let (has_bottlenecks, first) = (depth >= 50, if depth >= 50 { 256 } else { 64 });
        let stages = (0..4).map(|stage| (blocks[stage], first << stage)).collect();
        Some(Self { stem: 64, stages, has_bottlenecks, halves_first_stage: false, strides_early: false })
    }

    /// The channels that its head takes.
    pub fn features(&self) -> usize {
        self.stages.last().map_or(self.stem, |stage| stage.1)
    }

    pub(super) fn layers(&self) -> Vec<Layer> {
        let conv = |part, [filters, channels, size, stride]: [usize; 4], input, output| Layer {
            part: Some(part),
            filters: [filters, channels, size, size],
            stride,
            has_relu: true,
            input,
            residual: None,
            output,
        };
        let stem = conv(Part::Stem, [self.stem, 3, 7, 2], PIXELS, 0);
        let (mut layers, mut channels) =
            (vec![stem, Layer { part: None, input: 0, output: 1, ..stem }], self.stem);
        for (stage, &(blocks, width)) in self.stages.iter().enumerate() {
            for block in 0..blocks {
                let stride = if block == 0 && (stage > 0 || self.halves_first_stage) { 2 } else { 1 };
                let input = layers[layers.len() - 1].output;
                let ([first, second, mut shortcut], narrow) =
                    ([1, 2, 3].map(|it| (input + it) % PIXELS), width / 4);
                if stride > 1 || channels != width {
                    let projection =
                        conv(Part::Shortcut(stage, block), [width, channels, 1, stride], input, shortcut);
                    layers.push(Layer { has_relu: false, ..projection });
                } else {
                    shortcut = input;
                }
                let [early, late] = if self.strides_early { [stride, 1] } else { [1, stride] };
                let sizes: &[_] = match self.has_bottlenecks {
                    true => &[[narrow, channels, 1, early], [narrow, narrow, 3, late], [width, narrow, 1, 1]],
                    false => &[[width, channels, 3, stride], [width, width, 3, 1]],
                };
                let buffers = [input, first, second, first];
                for (index, &own) in sizes.iter().enumerate() {
                    let layer =
                        conv(Part::Layer(stage, block, index), own, buffers[index], buffers[index + 1]);
                    layers.push(Layer { residual: (index + 1 == sizes.len()).then_some(shortcut), ..layer });
                }
                channels = width;
            }
        }
        layers
    }
}
