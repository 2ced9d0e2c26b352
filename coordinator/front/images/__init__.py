"""From a request's images to pixels and prompt tokens. Only a server whose model takes images loads these modules."""
