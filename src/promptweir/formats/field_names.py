"""The field names and type names that providers' protocols define."""

import re

_FIELD_NAMES = """
    role content type name id text refusal status title description url data source context summary reason error
    messages input instructions system model metadata user stop stop_sequences include documents prediction
    tools functions tool_choice function_call tool_calls function custom arguments parameters tool_call_id call_id
    input_schema input_examples properties items required enum schema json_schema response_format format
    output_config output_format mcp_servers server_label safety_identifier prompt_cache_key chat_template_kwargs
    previous_response_id conversation prompt variables container reasoning reasoning_content effort
    output result results stdout stderr queries query action command code annotations citations cited_text
    tool_use_id thinking signature encrypted_content encrypted_index cache_control
    image image_url input_audio audio audio_url video video_url detail file filename file_data file_id file_url
    base64 media_type mime_type mimeType document bytes toolUse toolResult json
    args artifact additional_kwargs response_metadata invalid_tool_calls tool_call_chunks
    contents parts response functionCall functionResponse function_response inlineData inline_data fileData
    fileUri file_uri executableCode executable_code codeExecutionResult code_execution_result
    thoughtSignature thought_signature images value tool_name resource blob uri structuredContent
    systemInstruction system_instruction generationConfig generation_config cachedContent cached_content
    functionDeclarations function_declarations suffix options
"""
PROTOCOL_FIELD_NAMES = frozenset(_FIELD_NAMES.split())
"""The only keys that may appear in `Part.path`. Paths reach logs, and any other key could be user data."""

PROTOCOL_TYPE_NAME = re.compile(
    r"((text|image|audio|video|file|document|url|base64|input|output|content|message|tool|function|custom|server|use|call"
    r"|result|web|search|fetch|shell|code|execution|computer|mcp|reasoning|summary|thinking|redacted|refusal|ephemeral"
    r"|json|schema|object|array|string|number|integer|boolean|null)(_|\Z)){1,5}"
)
"""A block's `type` that consists only of protocol words. It is not scored, so it can never block a request."""
