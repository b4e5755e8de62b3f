//! The fields by which NSS files a certificate.

/// Each is a whole DER element.
pub struct Names<'a> {
    pub serial: &'a [u8],
    pub issuer: &'a [u8],
    pub subject: &'a [u8],
}

/// Reads a version 3 certificate.
pub fn names(certificate: &[u8]) -> Option<Names<'_>> {
    let mut rest = contents(contents(certificate)?)?;
    let mut fields = [&[][..]; 6];
    for field in &mut fields {
        let (head, length) = head(rest)?;
        (*field, rest) = rest.split_at_checked(head + length)?;
    }
    let [_version, serial, _algorithm, issuer, _validity, subject] = fields;
    Some(Names { serial, issuer, subject })
}

/// The lengths of the first element's head and of its contents.
fn head(element: &[u8]) -> Option<(usize, usize)> {
    match *element {
        [_, length @ ..=0x7f, ..] => Some((2, length.into())),
        [_, 0x81, length, ..] => Some((3, length.into())),
        [_, 0x82, high, low, ..] => Some((4, u16::from_be_bytes([high, low]).into())),
        _ => None,
    }
}

fn contents(element: &[u8]) -> Option<&[u8]> {
    let (head, length) = head(element)?;
    element.get(head..head + length)
}
