CREATE FUNCTION plsfi_call() RETURNS language_handler AS 'MODULE_PATHNAME' LANGUAGE c;
-- Not TRUSTED, as a function's body names a file on the server.
CREATE LANGUAGE plsfi HANDLER plsfi_call;
