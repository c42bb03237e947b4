"""What the server and a site share: model arithmetic, codecs, frames and credentials."""
