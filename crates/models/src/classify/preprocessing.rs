//! How a model wants its pictures, as transformers' image processors and timm's transforms read that.

use ferrokern::{Float, Op, PixelFormat, Preprocess, Stream, Tensor};
use serde::Deserialize;

use crate::Result;
use crate::architectures::{Pixels, one_of};
use crate::files::Settings;

/// No network takes larger inputs, and a frame's longer side then stays within the kernel's limit.
const LONGEST_SIDE: usize = 2048;
/// From this size on, ConvNeXT's processor stretches a picture instead of cropping it.
const STRETCHED_SIDE: usize = 384;
/// Pillow's numbers for its filters.
const BILINEAR: u32 = 2;
const BICUBIC: u32 = 3;

/// What timm's `pretrained_cfg` has for training, for other sizes and for the record.
#[rustfmt::skip]
const TIMM_HARMLESS: &[&str] = &[
    "classifier", "custom_load", "description", "first_conv", "fixed_input_size", "hf_hub_*", "label_*", "license",
    "min_input_size", "notes", "num_classes", "origin_url", "paper_*", "pool_size", "tag", "test_*",
];

#[derive(Debug)]
pub struct Preprocessing {
    /// The side of the network's input.
    pub side: usize,
    /// What a picture's shorter side is resized to before the crop, unless it is stretched.
    shorter: Option<usize>,
    /// Whether a crop that cannot be centred starts at an even pixel, as torchvision's does, or at the earlier one.
    rounds_to_even: bool,
    is_cubic: bool,
    mean: [f32; 3],
    deviation: [f32; 3],
}

#[derive(Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "expected a number, `shortest_edge`, or `height` and `width`"
)]
enum Size {
    Side(usize),
    Shortest { shortest_edge: usize },
    Both { height: usize, width: usize },
}

impl Preprocessing {
    /// From preprocessor_config.json. Where that names no class, the model `is_vit` or takes ConvNeXT's.
    pub fn of_transformers(mut file: Settings, mut is_vit: bool) -> Result<Self> {
        for name in ["feature_extractor_type", "image_processor_type"] {
            match file.optional::<String>(name)? {
                Some(class)
                    if ["ViT", "ConvNext"].iter().any(|it| {
                        class.starts_with(&format!("{it}Image")) || class == format!("{it}FeatureExtractor")
                    }) =>
                {
                    is_vit = class.starts_with("ViT");
                }
                Some(class) => return Err(file.unsupported(name, class, "ViT's or ConvNext's")),
                None => {}
            }
        }
        let side = match file.or("size", Size::Side(if is_vit { 224 } else { STRETCHED_SIDE }))? {
            Size::Side(side) => side,
            Size::Shortest { shortest_edge } if !is_vit => shortest_edge,
            Size::Both { height, width } if is_vit && height == width => height,
            _ => {
                return Err(
                    file.malformed("size", "is not a square for a ViT, or a `shortest_edge` for a ResNet")
                );
            }
        };
        let share = if is_vit { None } else { Some(file.optional("crop_pct")?.unwrap_or(0.875)) };
        let is_cubic = match file.or("resample", if is_vit { BILINEAR } else { BICUBIC })? {
            filter @ (BILINEAR | BICUBIC) => filter == BICUBIC,
            other => return Err(file.unsupported("resample", other, "2 or 3: bilinear or bicubic")),
        };
        let given = (file.or("image_mean", [0.5; 3])?, file.or("image_std", [0.5; 3])?);
        let (mean, deviation) = if file.or("do_normalize", true)? { given } else { ([0.0; 3], [1.0; 3]) };
        file.only("do_resize", true)?;
        file.only("do_rescale", true)?;
        let factor: f64 = file.or("rescale_factor", 1.0 / 255.0)?;
        if (255.0 * factor - 1.0).abs() > 1e-6 {
            return Err(file.unsupported("rescale_factor", factor, "1/255"));
        }
        let stretched = Self { side, shorter: None, rounds_to_even: false, is_cubic, mean, deviation };
        let checked =
            stretched.checked(&file, ["size", "image_std"], share.filter(|_| side < STRETCHED_SIDE))?;
        file.finish(&["_*", "data_format", "default_to_square", "do_convert_rgb", "processor_class"])
            .map(|()| checked)
    }

    /// From the `pretrained_cfg` of config.json, at the size that the model was trained at.
    pub fn of_timm(mut file: Settings) -> Result<Self> {
        let side = match file.or("input_size", [3, 224, 224])? {
            [3, height, width] if height == width => height,
            other => return Err(file.unsupported("input_size", other.to_vec(), "a square of 3 channels")),
        };
        file.or_insert("interpolation", "bicubic");
        file.only("crop_mode", "center")?;
        let stretched = Self {
            side,
            shorter: None,
            rounds_to_even: true,
            is_cubic: one_of(&mut file, "interpolation", &["bicubic", "bilinear"])? == "bicubic",
            mean: file.or("mean", [0.485, 0.456, 0.406])?,
            deviation: file.or("std", [0.229, 0.224, 0.225])?,
        };
        let share = file.or("crop_pct", 0.875)?;
        let checked = stretched.checked(&file, ["input_size", "std"], Some(share))?;
        file.finish(TIMM_HARMLESS).map(|()| checked)
    }

    /// With a crop that keeps this `share` of the shorter side. The names are those of the settings in `file`.
    fn checked(self, file: &Settings, [size, deviation]: [&str; 2], share: Option<f64>) -> Result<Self> {
        if !(1..=LONGEST_SIDE).contains(&self.side) {
            return Err(file.unsupported(size, self.side, format!("a side of 1 to {LONGEST_SIDE}")));
        } else if !self.deviation.iter().all(|it| it.is_normal()) {
            return Err(file.unsupported(deviation, self.deviation.to_vec(), "numbers that are not 0"));
        } else if let Some(share) = share.filter(|share| !(0.5..=1.0).contains(share)) {
            return Err(file.unsupported("crop_pct", share, "0.5 to 1"));
        }
        Ok(Self { shorter: share.map(|share| (self.side as f64 / share) as usize), ..self })
    }

    /// Queues the preprocessing of `frame` into image `index` of `pixels`.
    pub fn launch<T: Float>(
        &self,
        stream: &Stream,
        frame: &Tensor<u8, 4>,
        pixels: Pixels<T>,
        index: usize,
    ) -> ferrokern::Result<()> {
        let ([_, height, width, _], mut op) = (frame.shape(), Preprocess::new(frame, PixelFormat::Rgb));
        if let Some(shorter) = self.shorter {
            let resized = [height, width].map(|side| shorter * side / height.min(width));
            let half = |spare: usize| {
                if self.rounds_to_even { (spare as f64 / 2.0).round_ties_even() as usize } else { spare / 2 }
            };
            op = op.resize(resized).crop_at(resized.map(|side| half(side - self.side)));
        }
        let normalised = |scale: f32| {
            if self.is_cubic { op.bicubic() } else { op }
                .normalize(self.mean, self.deviation.map(|it| it * scale))
        };
        match pixels {
            Pixels::Float(pixels) => normalised(1.0).launch(stream, pixels.slice(0, index..=index)?),
            Pixels::Int8(pixels, scale) => normalised(scale).launch(stream, pixels.slice(0, index..=index)?),
        }
    }
}
