//! ResNets as transformers and timm store them.

use ferrokern::{Float, StoredFilters, Stream};

use super::{Part, ResNet, ResNetLayout};
use crate::architectures::config;
use crate::files::Settings;
use crate::{Checkpoint, Error, ModelFiles, Result};

/// PyTorch's default, which both keep.
const EPSILON: f32 = 1e-5;
/// Far more blocks than any ResNet has. It bounds the list of layers before the checkpoint has confirmed them.
const MOST_BLOCKS: usize = 4096;

impl<T: Float> ResNet<T> {
    /// Reads a `ResNetForImageClassification` of so many `classes`.
    pub(crate) fn load(files: &ModelFiles, stream: &Stream, classes: usize) -> Result<Self> {
        let names = |part| {
            let module = match part {
                Part::Stem => "embedder.embedder".to_owned(),
                Part::Layer(stage, block, index) => {
                    format!("encoder.stages.{stage}.layers.{block}.layer.{index}")
                }
                Part::Shortcut(stage, block) => format!("encoder.stages.{stage}.layers.{block}.shortcut"),
            };
            ["convolution", "normalization"].map(|own| format!("resnet.{module}.{own}"))
        };
        Self::read(files, stream, &layout(config::open(files, "resnet")?)?, names, ("classifier.1", classes))
    }

    /// Reads one of timm's.
    pub(crate) fn load_timm(
        files: &ModelFiles,
        stream: &Stream,
        layout: &ResNetLayout,
        classes: usize,
    ) -> Result<Self> {
        let names = |part| match part {
            Part::Stem => ["conv1", "bn1"].map(str::to_owned),
            Part::Layer(stage, block, index) => {
                ["conv", "bn"].map(|own| format!("layer{}.{block}.{own}{}", stage + 1, index + 1))
            }
            Part::Shortcut(stage, block) => {
                [0, 1].map(|own| format!("layer{}.{block}.downsample.{own}", stage + 1))
            }
        };
        Self::read(files, stream, layout, names, ("fc", classes))
    }

    /// `names` gives the modules of a convolution and of its batch norm.
    fn read(
        files: &ModelFiles,
        stream: &Stream,
        layout: &ResNetLayout,
        names: impl Fn(Part) -> [String; 2],
        (head, classes): (&str, usize),
    ) -> Result<Self> {
        let checkpoint = Checkpoint::open(files)?;
        let filters = |part, shape: [usize; 4]| {
            let [conv, norm] = names(part);
            let values = checkpoint.read(&format!("{conv}.weight"), &shape)?;
            let vector = |name| checkpoint.read::<f32>(&format!("{norm}.{name}"), &shape[..1]);
            let parts = [vector("weight")?, vector("bias")?, vector("running_mean")?, vector("running_var")?];
            let folded = StoredFilters::pytorch(&values, shape)
                .and_then(|it| it.batch_norm(parts.each_ref().map(|it| &it[..]), EPSILON));
            folded.map_err(|cause| Error::StoredWeight {
                path: checkpoint.path().to_owned(),
                tensors: vec![conv, norm],
                cause: Box::new(cause),
            })
        };
        let weight = checkpoint.upload(stream, &format!("{head}.weight"), [classes, layout.features()])?;
        let network = Self::new(
            stream,
            layout,
            filters,
            (weight, checkpoint.upload(stream, &format!("{head}.bias"), [classes])?),
        )?;
        checkpoint.finish(&["*.num_batches_tracked"]).map(|()| network)
    }
}

/// The defaults are those of transformers' `ResNetConfig`.
fn layout(mut file: Settings) -> Result<ResNetLayout> {
    let (depths, widths) =
        (file.or("depths", vec![3, 4, 6, 3])?, file.or("hidden_sizes", vec![256, 512, 1024, 2048])?);
    if !(1..=16).contains(&depths.len())
        || depths.len() != widths.len()
        || depths.iter().any(|it| !(1..=MOST_BLOCKS).contains(it))
    {
        return Err(file.unsupported(
            "depths",
            depths,
            format!("1 to {MOST_BLOCKS} blocks for each of up to 16 `hidden_sizes`"),
        ));
    }
    file.or_insert("layer_type", "bottleneck");
    let layout = ResNetLayout {
        stem: file.or("embedding_size", 64)?,
        stages: depths.into_iter().zip(widths).collect(),
        has_bottlenecks: config::one_of(&mut file, "layer_type", &["basic", "bottleneck"])? == "bottleneck",
        halves_first_stage: file.or("downsample_in_first_stage", false)?,
        strides_early: file.or("downsample_in_bottleneck", false)?,
    };
    file.only("num_channels", 3)?;
    file.only("hidden_act", "relu")?;
    // Only a backbone reads these.
    config::finish(file, &["out_features", "out_indices", "stage_names"]).map(|()| layout)
}
