//! From pictures to labels.

mod labels;
mod picture;
mod preprocessing;

use std::sync::Arc;

use ferrokern::{Float, Op, Softmax, Stream, Tensor};
pub use picture::Picture;
use preprocessing::Preprocessing;

use crate::architectures::{ResNet, ResNetLayout, Vit, model_type};
use crate::{Error, ModelFiles, Result};

/// An image classifier with its preprocessing and its labels: a ResNet or a ViT of transformers, or a ResNet of timm.
///
/// ```no_run
/// use ferrokern::f16;
/// use ferrokern_models::{Classifier, DeviceKind, ModelFiles, Picture};
///
/// let stream = DeviceKind::Gpu.open()?.stream()?;
/// let classifier = Classifier::<f16>::load(&ModelFiles::open("timm/resnet18.a1_in1k")?, &stream)?;
/// let labels = classifier.classify(&[Picture::open("cat.jpg")?], 5)?;
/// println!("{}", labels[0][0].name);
/// # Ok::<(), ferrokern_models::Error>(())
/// ```
pub struct Classifier<T> {
    stream: Stream,
    network: Network<T>,
    preprocessing: Preprocessing,
    labels: Vec<String>,
}

enum Network<T> {
    ResNet(Arc<ResNet<T>>),
    Vit(Arc<Vit<T>>),
}

/// A class, and how likely a picture is of it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Label<'a> {
    /// The model's name for it.
    pub name: &'a str,
    /// From the softmax over all classes.
    pub probability: f32,
}

impl<T: Float> Classifier<T> {
    /// Reads the model, and puts its weights on the device of `stream`.
    pub fn load(files: &ModelFiles, stream: &Stream) -> Result<Self> {
        files.refuse_gguf("a GGUF file holds no image classifier")?;
        let mut config = files.settings("config.json")?;
        let Some(architecture) = config.optional::<String>("architecture")? else {
            return Self::load_transformers(files, stream);
        };
        let depth = architecture.strip_prefix("resnet").and_then(|depth| depth.parse().ok());
        let Some(layout) = depth.and_then(ResNetLayout::of_depth) else {
            return Err(config.unsupported("architecture", architecture, "resnet18, 34, 50, 101 or 152"));
        };
        let (labels, preprocessing) =
            (labels::of_timm(&mut config)?, Preprocessing::of_timm(config.section("pretrained_cfg")?)?);
        config.only("global_pool", "avg")?;
        config.only("num_features", layout.features())?;
        config.finish(&[])?;
        let network = Network::ResNet(Arc::new(ResNet::load_timm(files, stream, &layout, labels.len())?));
        Ok(Self { stream: stream.clone(), network, preprocessing, labels })
    }

    fn load_transformers(files: &ModelFiles, stream: &Stream) -> Result<Self> {
        const PROCESSOR: &str = "preprocessor_config.json";
        let is_vit = model_type(files, &["resnet", "vit"])? == "vit";
        let labels = labels::of_transformers(files.settings("config.json")?)?;
        let preprocessing = Preprocessing::of_transformers(files.settings(PROCESSOR)?, is_vit)?;
        let network = if is_vit {
            let vit = Vit::load(files, stream, labels.len())?;
            if vit.image_side() != preprocessing.side {
                let expected = format!("the model's `image_size` of {}", vit.image_side());
                return Err(files.settings(PROCESSOR)?.unsupported("size", preprocessing.side, expected));
            }
            Network::Vit(Arc::new(vit))
        } else {
            Network::ResNet(Arc::new(ResNet::load(files, stream, labels.len())?))
        };
        Ok(Self { stream: stream.clone(), network, preprocessing, labels })
    }

    /// Turns a ResNet into INT8. Each activation's scale covers `percentile` percent of what the `samples` give, which
    /// should be like the pictures to come.
    pub fn quantize(self, samples: impl IntoIterator<Item = Picture>, percentile: f64) -> Result<Self> {
        let (Network::ResNet(network), mut samples) = (&self.network, samples.into_iter()) else {
            return Err(Error::NoInt8);
        };
        let (stream, side) = (&self.stream, self.preprocessing.side);
        let quantized =
            network.quantize(stream, ([1, side, side], percentile), |pixels| -> Result<bool> {
                let Some(sample) = samples.next() else { return Ok(false) };
                Ok(self.preprocessing.launch(stream, &self.upload(&sample)?, pixels, 0).map(|()| true)?)
            })?;
        Ok(Self { network: Network::ResNet(Arc::new(quantized.ok_or(Error::NoInt8)?)), ..self })
    }

    fn upload(&self, picture: &Picture) -> ferrokern::Result<Tensor<u8, 4>> {
        self.stream.upload(picture.bytes(), [1, picture.size()[0], picture.size()[1], 3])
    }

    /// The `count` likeliest labels of each picture, from the likeliest. They run as one batch, which is one graph from
    /// their bytes on.
    pub fn classify(&self, pictures: &[Picture], count: usize) -> Result<Vec<Vec<Label<'_>>>> {
        let (stream, side) = (&self.stream, self.preprocessing.side);
        let frames =
            pictures.iter().map(|picture| self.upload(picture)).collect::<ferrokern::Result<Vec<_>>>()?;
        let mut batch = match &self.network {
            Network::ResNet(network) => network.batch(stream, [frames.len(), side, side])?,
            Network::Vit(network) => network.batch(stream, frames.len())?,
        };
        let mut probabilities = stream.zeros([frames.len(), self.labels.len()])?;
        let graph = stream.capture(|stream| {
            for (index, frame) in frames.iter().enumerate() {
                self.preprocessing.launch(stream, frame, batch.pixels(), index)?;
            }
            Softmax::new(batch.launch(stream)?).launch(stream, &mut probabilities)
        })?;
        graph.replay()?;
        let probabilities = stream.download(&probabilities)?;
        if probabilities.iter().any(|probability| !probability.is_finite()) {
            return Err(Error::Overflow { element: T::NAME });
        }
        let likeliest = |row: &[f32]| {
            let mut labels: Vec<_> =
                self.labels.iter().zip(row).map(|(name, &probability)| Label { name, probability }).collect();
            labels.sort_by(|a, b| b.probability.total_cmp(&a.probability));
            labels.truncate(count);
            labels
        };
        Ok(probabilities.chunks(self.labels.len()).map(likeliest).collect())
    }
}
