# promptweir serve
# GUARD_URL=http://127.0.0.1:8000 GUARD_KEY=none OPENAI_API_KEY=... litellm --config examples/litellm.yaml
model_list:
  - model_name: gpt-4o-mini
    litellm_params:
      model: openai/gpt-4o-mini

guardrails:
  - guardrail_name: promptweir
    litellm_params:
      guardrail: generic_guardrail_api
      # during_call would let the model read the prompt first. post_call checks replies.
      mode: [pre_call, post_call]
      streaming_buffer_until_moderated: true # without it, a streamed reply is delivered before it is checked
      forward_messages_as_sent: true # without it, LiteLLM omits the fields and blocks that it has no type for
      default_on: true
      api_base: os.environ/GUARD_URL
      api_key: os.environ/GUARD_KEY
