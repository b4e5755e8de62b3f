//! What a host answers: real credentials are taken out of it, and the values that it issues are learned.

mod echoes;
mod issued;
mod range;
mod scrubber;

use http::StatusCode;
use http::header::{self, HeaderMap, HeaderValue};

use super::frames::Framing;
use super::inflate::Inflater;
use super::{Exchange, Refusal};
pub(super) use echoes::Echoes;
pub(super) use range::ByteRange;
pub use scrubber::Scrubber;

impl Exchange {
    /// Asks the host for nothing that would hide an echo, or a hosted tool, from the gateway.
    pub(super) fn ask_for_readable_response(&mut self, request: &mut HeaderMap) -> Result<(), Refusal> {
        if !self.may_echo && !self.refuses_tools {
            return Ok(());
        }
        let mut is_unusual = false;
        for (name, value) in request.iter_mut() {
            match name.as_str() {
                "accept-encoding" | "grpc-accept-encoding" | "connect-accept-encoding" if self.may_echo => {
                    *value = HeaderValue::from_static("identity");
                }
                "range" | "x-ms-range" | "accept-charset" | "sec-websocket-extensions" => is_unusual = true,
                _ => {}
            }
        }
        if is_unusual {
            request.remove(header::SEC_WEBSOCKET_EXTENSIONS);
            request.remove(header::ACCEPT_CHARSET);
            if self.may_echo {
                self.range = ByteRange::widen(request, self.vault.echoes()?.reach());
            }
        }
        Ok(())
    }

    /// Scrubs a response's head, and learns from it. The body must go through the scrubber, if there
    /// is one. The status changes only when a range turns out to lie past the end.
    pub fn response(
        &self,
        status: &mut StatusCode,
        headers: &mut HeaderMap,
    ) -> Result<Option<Scrubber>, Refusal> {
        let scrubber = self.may_echo.then(|| self.scrubber(status, headers)).transpose()?;
        self.learn(headers);
        Ok(scrubber)
    }

    fn scrubber(&self, status: &mut StatusCode, headers: &mut HeaderMap) -> Result<Scrubber, Refusal> {
        let mut scrubber = Scrubber::new(&self.vault)?;
        scrubber.trailers(headers);
        let kind = headers.get(header::CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
        if *status == StatusCode::SWITCHING_PROTOCOLS {
            scrubber.unframe(Framing::WebSocket);
        } else if kind.starts_with(b"application/connect+")
            || (kind.starts_with(b"application/grpc") && !kind.starts_with(b"application/grpc-web-text"))
        {
            scrubber.unframe(Framing::Grpc);
        } else if kind.starts_with(b"application/vnd.amazon.eventstream") {
            scrubber.unframe(Framing::EventStream);
        }
        let inflater = Inflater::for_headers(headers)?;
        if *status == StatusCode::PARTIAL_CONTENT {
            let range = self.range.filter(|_| inflater.is_none());
            let window = range.and_then(|range| range.narrow(status, headers));
            scrubber.keep_only(window.ok_or_else(|| {
                Refusal::credential("this part of a response cannot be checked for an echoed credential")
            })?);
        } else if let Some(inflater) = inflater {
            headers.remove(header::CONTENT_ENCODING);
            headers.remove(header::CONTENT_LENGTH);
            scrubber.inflate(inflater);
        }
        Ok(scrubber)
    }
}
