//! Range requests, with which a job could fetch an echoed credential a few bytes at a time.
//!
//! The host is asked for a margin on both sides, wide enough to hold any echo that overlaps the
//! range. The job gets exactly the bytes that it asked for, after they are scrubbed.

use std::ops::Range;

use http::StatusCode;
use http::header::{self, HeaderMap, HeaderValue};

#[derive(Clone, Copy, Debug)]
pub struct ByteRange {
    wanted: Wanted,
    margin: u64,
}

#[derive(Clone, Copy, Debug)]
enum Wanted {
    /// The first byte, and the last.
    Span(u64, Option<u64>),
    /// So many bytes at the end.
    Suffix(u64),
}

impl ByteRange {
    /// Widens a request's range. Any other kind is dropped, and the host sends the whole.
    pub fn widen(request: &mut HeaderMap, margin: usize) -> Option<Self> {
        let (azure, standard) = (request.remove("x-ms-range"), request.remove(header::RANGE));
        let range = azure.or(standard)?;
        let margin = margin as u64;
        let wanted = match range.to_str().ok()?.trim().strip_prefix("bytes=")?.split_once('-')? {
            ("", length) => Wanted::Suffix(length.parse().ok()?),
            (first, "") => Wanted::Span(first.parse().ok()?, None),
            (first, last) => Wanted::Span(first.parse().ok()?, Some(last.parse().ok()?)),
        };
        let wider = match wanted {
            Wanted::Suffix(length) => format!("bytes=-{}", length.checked_add(margin)?),
            Wanted::Span(first, None) => format!("bytes={}-", first.saturating_sub(margin)),
            Wanted::Span(first, Some(last)) if first > last => return None,
            Wanted::Span(first, Some(last)) => {
                format!("bytes={}-{}", first.saturating_sub(margin), last.checked_add(margin)?)
            }
        };
        request.insert(header::RANGE, HeaderValue::try_from(wider).ok()?);
        Some(Self { wanted, margin })
    }

    /// Rewrites a 206's head for the range that the job wanted, and says which bytes of the body
    /// those are. `None` if the host did not send the margins.
    pub fn narrow(self, status: &mut StatusCode, response: &mut HeaderMap) -> Option<Range<u64>> {
        let sent = response.get(header::CONTENT_RANGE)?.to_str().ok()?.strip_prefix("bytes ")?;
        let (span, size) = sent.split_once('/')?;
        let (from, to) = span.split_once('-')?;
        let (from, to, size): (u64, u64, u64) = (from.parse().ok()?, to.parse().ok()?, size.parse().ok()?);
        let (first, last) = match self.wanted {
            Wanted::Span(first, last) => (first, last.unwrap_or(u64::MAX)),
            Wanted::Suffix(length) => (size.saturating_sub(length), u64::MAX),
        };
        let (range, kept) = if first >= size {
            *status = StatusCode::RANGE_NOT_SATISFIABLE;
            (format!("bytes */{size}"), 0..0)
        } else {
            let last = last.min(if to >= size - 1 { size - 1 } else { to.checked_sub(self.margin)? });
            if from > first.saturating_sub(self.margin) || last < first {
                return None;
            }
            (format!("bytes {first}-{last}/{size}"), first - from..last - from + 1)
        };
        response.insert(header::CONTENT_RANGE, HeaderValue::try_from(range).ok()?);
        response.insert(header::CONTENT_LENGTH, (kept.end - kept.start).into());
        Some(kept)
    }
}
