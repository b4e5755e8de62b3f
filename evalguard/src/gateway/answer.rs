//! The gateway's own answers. Their bodies have the shape that model SDKs show as an error's text.

use http::header::{CONTENT_TYPE, HeaderName};
use http::{HeaderValue, Response, StatusCode};
use serde_json::json;

use super::body::Download;
use crate::secrets::Refusal;

/// Says why the gateway answered in the server's place.
const REASON: HeaderName = HeaderName::from_static("evalguard-reason");

/// 403 for every refusal, a budget's too: clients would retry a 429.
pub fn refused(refusal: &Refusal) -> Response<Download> {
    answer(StatusCode::FORBIDDEN, refusal.reason.as_str(), &refusal_message(refusal))
}

/// The same answer, for a connection that hyper does not hold.
pub fn refused_on_the_wire(refusal: &Refusal) -> String {
    let (reason, body) = (refusal.reason.as_str(), body(refusal.reason.as_str(), &refusal_message(refusal)));
    format!(
        "HTTP/1.1 403 Forbidden\r\nContent-Type: application/json\r\nEvalguard-Reason: {reason}\r\n\
         Connection: close\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

pub fn unreachable(cause: &str) -> Response<Download> {
    answer(StatusCode::BAD_GATEWAY, "upstream", &format!("evalguard got {cause}"))
}

fn refusal_message(Refusal { reason, detail }: &Refusal) -> String {
    format!("evalguard refused this request ({}): {detail}", reason.as_str())
}

fn answer(status: StatusCode, reason: &'static str, message: &str) -> Response<Download> {
    let mut response = Response::new(Download::Own(Some(body(reason, message).into())));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response.headers_mut().insert(REASON, HeaderValue::from_static(reason));
    response
}

fn body(reason: &str, message: &str) -> String {
    format!("{}\n", json!({ "error": { "type": "evalguard", "code": reason, "message": message } }))
}
