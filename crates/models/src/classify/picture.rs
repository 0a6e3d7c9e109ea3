//! Photographs, as people have them.

use std::fmt::{self, Display};
use std::fs::{self, File};
use std::io::BufReader;
use std::path::Path;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, RgbImage};

use crate::{Error, Result};

const MOST_PIXELS: u64 = 200_000_000;
/// Resizing keeps the proportions, so a longer side could outgrow the kernel's coordinates.
const LONGEST_SIDE: u32 = 1 << 16;

/// An upright picture in 8-bit RGB.
#[derive(Clone, PartialEq, Eq)]
pub struct Picture(RgbImage);

impl Picture {
    /// Decodes a JPEG, PNG, WebP, GIF, TIFF or BMP file, whatever its name, and turns it as its EXIF tag says. Alpha is
    /// dropped, as Pillow drops it.
    ///
    /// # Errors
    /// If it is corrupt, or claims over 200 megapixels or a side over 65,536.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let refuse = |cause: &dyn Display| Error::Image { path: path.to_owned(), cause: cause.to_string() };
        let mut reader =
            ImageReader::open(path).and_then(ImageReader::with_guessed_format).map_err(|it| refuse(&it))?;
        let (format, mut limits) = (reader.format(), Limits::default());
        // The widest pixel has four channels of 32 bits.
        limits.max_alloc = Some(16 * MOST_PIXELS);
        reader.limits(limits);
        let mut decoder = reader.into_decoder().map_err(|cause| refuse(&cause))?;
        let (width, height) = decoder.dimensions();
        if !(1..=MOST_PIXELS).contains(&(u64::from(width) * u64::from(height)))
            || width.max(height) > LONGEST_SIDE
        {
            return Err(refuse(&format!(
                "it has {width} × {height} pixels, but the limits are 200 megapixels and 65,536 a side"
            )));
        }
        if format == Some(ImageFormat::Jpeg) && !has_its_end(&fs::read(path).map_err(|cause| refuse(&cause))?)
        {
            return Err(refuse(&"it is cut short"));
        }
        let exif = decoder.exif_metadata().map_err(|cause| refuse(&cause))?;
        let exif = exif.or_else(|| (format == Some(ImageFormat::Png)).then(|| trailing_exif(path))?);
        // Some programs keep JPEG's prefix in other formats too.
        let tagged =
            exif.and_then(|it| Orientation::from_exif_chunk(it.strip_prefix(b"Exif\0\0").unwrap_or(&it)));
        let orientation = tagged.map_or_else(|| decoder.orientation(), Ok).map_err(|cause| refuse(&cause))?;
        let mut picture = DynamicImage::from_decoder(decoder).map_err(|cause| refuse(&cause))?;
        picture.apply_orientation(orientation);
        Ok(Self(picture.into_rgb8()))
    }

    /// The height and the width.
    pub fn size(&self) -> [usize; 2] {
        [self.0.height() as usize, self.0.width() as usize]
    }

    /// The red, green and blue of each pixel, row by row.
    pub fn bytes(&self) -> &[u8] {
        self.0.as_raw()
    }
}

/// The EXIF data that a PNG has after its pixels, where the `image` crate does not look.
fn trailing_exif(path: &Path) -> Option<Vec<u8>> {
    let mut reader = png::Decoder::new(BufReader::new(File::open(path).ok()?)).read_info().ok()?;
    reader.finish().ok()?;
    reader.info().exif_metadata.as_deref().map(Vec::from)
}

/// Whether a JPEG has the marker that ends it. The decoder would paint the rest of one that is cut short grey.
fn has_its_end(jpeg: &[u8]) -> bool {
    const END: [u8; 2] = [0xff, 0xd9];
    // The segments before the first scan, whose marker is 0xda, are stepped over, since a thumbnail in them has an end
    // of its own.
    let mut at = 2;
    while let Some(&[0xff, 0..=0xd9 | 0xdb..=0xfe, high, low]) = jpeg.get(at..at + 4) {
        at += 2 + usize::from(u16::from_be_bytes([high, low]));
    }
    jpeg.get(at..).is_some_and(|rest| rest.windows(2).any(|pair| pair == END))
}

impl fmt::Debug for Picture {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Picture{:?}", self.size())
    }
}
