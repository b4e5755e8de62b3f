//! Undoing a body's compression a little at a time.

use std::io::Write;
use std::mem;

use flate2::write::{MultiGzDecoder, ZlibDecoder};
use http::header::{self, HeaderMap};

use super::Refusal;

/// Deflate grows at most about a thousandfold, so one step gives at most 2 MiB.
const STEP: usize = 2048;
/// Past its first 64 MiB, a body may grow this many times.
const GREATEST_RATIO: u64 = 200;
const ALLOWANCE: u64 = 64 << 20;

pub struct Inflater {
    decoder: Decoder,
    /// How much more output the input so far has earned.
    credit: u64,
    is_corrupt: bool,
}

enum Decoder {
    Gzip(MultiGzDecoder<Vec<u8>>),
    Zlib(ZlibDecoder<Vec<u8>>),
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the compressed body is corrupt, so it cannot be checked for credentials")]
    Corrupt,
    #[error("the compressed body grows more than {GREATEST_RATIO} times, too much to be checked")]
    Bomb,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::credential(error.to_string())
    }
}

impl Inflater {
    /// For the coding that the headers declare, if any.
    pub fn for_headers(headers: &HeaderMap) -> Result<Option<Box<Self>>, Refusal> {
        let codings = |name| {
            let listed =
                headers.get_all(name).into_iter().flat_map(|value| value.as_bytes().split(|&b| b == b','));
            listed
                .map(<[u8]>::trim_ascii)
                .filter(|name| !name.is_empty() && !name.eq_ignore_ascii_case(b"identity"))
        };
        let unknown = || Refusal::credential("only gzip and deflate bodies can be checked for credentials");
        if codings(header::TRANSFER_ENCODING).any(|name| !name.eq_ignore_ascii_case(b"chunked")) {
            return Err(unknown());
        }
        let mut codings = codings(header::CONTENT_ENCODING).map(<[u8]>::to_ascii_lowercase);
        match (codings.next().as_deref(), codings.next()) {
            (None, _) => Ok(None),
            (Some(b"gzip" | b"x-gzip"), None) => Ok(Some(Self::gzip())),
            (Some(b"deflate"), None) => Ok(Some(Self::with(Decoder::Zlib(ZlibDecoder::new(Vec::new()))))),
            _ => Err(unknown()),
        }
    }

    /// For a body that is not labelled as compressed, and starts as gzip does.
    pub fn for_first_byte(byte: u8) -> Option<Box<Self>> {
        (byte == 0x1f).then(Self::gzip)
    }

    fn gzip() -> Box<Self> {
        Self::with(Decoder::Gzip(MultiGzDecoder::new(Vec::new())))
    }

    fn with(decoder: Decoder) -> Box<Self> {
        Box::new(Self { decoder, credit: ALLOWANCE, is_corrupt: false })
    }

    /// Takes some bytes from the front of `input`, and gives all that they complete. Lenient
    /// readers keep what comes before a fault, so that is given first, and the error next time.
    pub fn step(&mut self, input: &mut &[u8]) -> Result<Vec<u8>, Error> {
        if self.is_corrupt {
            return Err(Error::Corrupt);
        }
        let (taken, rest) = input.split_at(input.len().min(STEP));
        let mut write = |decoder: &mut dyn Write| {
            self.is_corrupt = decoder.write_all(taken).and_then(|()| decoder.flush()).is_err();
            if self.is_corrupt {
                // A write begins by handing over what the last one produced.
                let _ = decoder.write(&[0]);
            }
        };
        let plain = match &mut self.decoder {
            Decoder::Gzip(decoder) => {
                write(decoder);
                mem::take(decoder.get_mut())
            }
            Decoder::Zlib(decoder) => {
                write(decoder);
                mem::take(decoder.get_mut())
            }
        };
        if !self.is_corrupt {
            *input = rest;
        }
        let credit = self.credit + GREATEST_RATIO * taken.len() as u64;
        self.credit = credit.checked_sub(plain.len() as u64).ok_or(Error::Bomb)?;
        Ok(plain)
    }

    /// Fails if a gzip stream was cut short.
    pub fn finish(&mut self) -> Result<(), Error> {
        match &mut self.decoder {
            Decoder::Gzip(decoder) if self.credit != ALLOWANCE => {
                decoder.try_finish().map_err(|_| Error::Corrupt)
            }
            _ => Ok(()),
        }
    }
}
