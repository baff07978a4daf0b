// Starts Swagger UI on this service's OpenAPI document.

SwaggerUIBundle({
  dom_id: "#spec",
  url: "openapi.json",
  deepLinking: true,
  displayRequestDuration: true,
  filter: true,
  validatorUrl: null, // The default sends the document's address to swagger.io.
});
